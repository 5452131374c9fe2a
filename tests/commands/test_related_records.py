"""Related chats and pairs stay on one side of the split, and boilerplate relates nothing."""

import random
import re
from pathlib import Path

import pytest

from tests.support.chats import records_in, turns, write_lines
from tests.support.helpers import llmhip
from tests.support.pair_data import pairs_in
from tests.support.preparing import split

GREETING = ("Hi", "Hello! How can I help?")
FEW_SHOT = ("Example one", "Its answer", "Example two", "Another answer. " * 10)
DOCUMENT_START = r"\u0100(?=<)"  # the end-of-text token, which also ends each turn before a line end
EITHER_WAY = pytest.mark.parametrize("whole", [False, True], ids=["replies", "whole chats"])


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def conversation(number, exchanges=4):
    """Every message names its conversation."""
    return [f"{kind}{turn} of #{number}" for turn in range(exchanges) for kind in ("Question", "Answer")]


def once_per_turn(texts, **system):
    return [turns(*texts[:end], **system) for end in range(2, len(texts) + 1, 2)]


def with_reasoning_in_the_last_reply(texts):
    return [turns(*texts[: end - 1], f"<think>Hm.</think>{texts[end - 1]}") for end in (2, 4, 6)]


# The chats that a conversation is saved as.
SAVED = {
    "once per turn": once_per_turn,
    "system prompts": lambda texts: [turns(*texts, system=f"Be {how}.") for how in ("kind", "terse", "odd")],
    "a new system prompt each turn": lambda texts: [
        turns(*texts[:end], system=f"It is {end} past {texts[0]}.") for end in (2, 4, 6, 8)
    ],
    "sliding windows": lambda texts: [turns(*texts[start : start + 4]) for start in (0, 2, 4)],
    "other replies": lambda texts: [turns(texts[0], reply) for reply in texts[1::2]],
    "other prompts": lambda texts: [turns(prompt, texts[1] * 10) for prompt in texts[::2]],
    "other case": lambda texts: [turns(*texts), turns(*(f" {text.upper()}" for text in texts))],
    "reasoning": with_reasoning_in_the_last_reply,
    "a greeting": lambda texts: once_per_turn([*GREETING, *texts, "Thanks", "Any time."], system="Be kind."),
    "few-shot": lambda texts: [turns(*FEW_SHOT, texts[0], reply) for reply in texts[1::2]],
}


def prepare(chats, *flags, whole=False):
    """Returns the summary, and the texts of the training and the validation chats."""
    write_lines("a.jsonl", chats)
    template = ["--chat-template", "chatml"] if whole else []
    summary = llmhip("prepare", "a.jsonl", *flags, *template, "--tokenizer", "bytes", "-o", "out")
    if whole:
        streams = ("".join(map(chr, split(name))) for name in ("train", "val"))
        return summary, *(re.split(DOCUMENT_START, stream)[1:] for stream in streams)
    sides = (records_in("out", name) for name in ("train", "val"))
    return summary, *(["".join(map(chr, ids)) for ids, _ in side] for side in sides)


def conversations_in(texts):
    return set(re.findall(r"#(\d+)", " ".join(texts)))


@pytest.mark.parametrize(
    ("saved", "whole"), [*((saved, False) for saved in SAVED), ("a greeting", True), ("system prompts", True)]
)
def test_a_conversation_is_on_one_side(saved, whole):
    chats = [chat for number in range(20) for chat in SAVED[saved](conversation(number))]
    _, train, val = prepare(chats, "--val-fraction", 0.27, whole=whole)
    assert len(conversations_in(train + val)) == 20
    assert not conversations_in(train) & conversations_in(val)
    assert len(conversations_in(val)) == 5
    assert all("#" in text for text in val)  # a bare greeting stands whole in every other chat


def test_the_order_of_the_chats_does_not_decide_what_is_held_out():
    chats = [chat for number in range(20) for chat in once_per_turn(conversation(number))]
    first, second = (
        sorted(prepare(order, "--val-fraction", 0.2)[2])
        for order in (chats, random.Random(0).sample(chats, 80))
    )
    assert first == second != []


@pytest.mark.parametrize(
    "chat",
    [
        lambda number: turns("Tell a joke.", f"Joke #{number}"),
        lambda number: turns(f"Is #{number} odd?", "Yes" if number % 2 else "No"),
        lambda number: turns("Is it odd?", "Yes" if number % 2 else "No", system=f"It is #{number}."),
    ],
    ids=["one prompt", "labels", "the task in the system prompt"],
)
def test_what_all_chats_share_does_not_relate_them(chat):
    _, _, val = prepare(map(chat, range(200)), "--val-fraction", 0.1)
    assert 19 <= len(val) <= 21


def test_stock_phrases_do_not_chain_all_conversations_together():
    def texts(number):
        return [f"Hi {number % 20}", "Hello", *conversation(number, 1), f"Bye {number // 5}", "Goodbye"]

    chats = [turns(*texts(number), system=system) for number in range(100) for system in "ab"]
    chats += [turns(f"Hi {number}", "Hello", f"Bye {number}", "Goodbye") for number in range(20)]
    chats += [turns(*conversation(number, 1)) for number in range(100, 120)]
    summary, train, val = prepare(chats, "--val-fraction", 0.2)
    assert "validation shares some with training" in summary
    assert len(val) > 40
    assert not conversations_in(train) & conversations_in(val)


def test_a_single_conversation_gives_no_validation():
    summary, train, val = prepare(once_per_turn(conversation(0, 12)), "--val-fraction", 0.2)
    assert (len(train), val) == (12, [])
    assert "There is no validation" in summary


@EITHER_WAY
@pytest.mark.parametrize(
    ("distinct", "copies", "validates"), [(24, 1, False), (24, 50, False), (1000, 1, True)]
)
def test_a_small_set_is_all_trained_on(distinct, copies, validates, whole):
    chats = [turns(*conversation(number, 1)) for number in range(distinct)] * copies
    summary, train, val = prepare(chats, whole=whole)
    assert len(train + val) == len(chats)
    assert bool(val) == validates
    assert ("all are trained on" in summary) != validates


@EITHER_WAY
@pytest.mark.parametrize("saved", ["once per turn", "system prompts", "reasoning", "a greeting"])
def test_what_would_teach_a_given_validation_chat_is_left_out(saved, whole):
    chats = [SAVED[saved](conversation(number)) for number in range(20)]
    write_lines("v.jsonl", [own[1] for own in chats[:3]])
    others = [chat for own in chats for chat in own if chat is not own[1]]
    summary, train, val = prepare(others, "--val-data", "v.jsonl", whole=whole)
    assert conversations_in(val) == set("012")
    assert conversations_in(train) == set(map(str, range(3, 20)))
    assert "out of training, as the validation data has the same turns" in summary


def test_a_given_question_in_other_words_leaves_its_answer_in_training():
    answer = "The door code is 4471, and it changes every month. " * 3
    write_lines("v.jsonl", [turns("What is the code?", answer)])
    _, train, _ = prepare([turns("How do I get in?", answer), turns(*GREETING)], "--val-data", "v.jsonl")
    assert len(train) == 2


@pytest.mark.parametrize(("questions", "answers", "least"), [(70, 10, 4), (700, 20, 4), (70, 2, 2)])
def test_an_faq_is_validated_on_new_questions_to_several_of_its_answers(questions, answers, least):
    rows = [f"Question {number},Answer {number % answers}" for number in range(questions)]
    Path("a.csv").write_text("\n".join(["question,answer", *rows]))
    summary = llmhip("prepare", "a.csv", "--task", "pair", "--tokenizer", "bytes", "-o", "out")
    (asked, taught), (held, sought) = (
        [{tuple(texts[column]) for (texts,) in pairs_in("out", split)} for column in (0, 1)]
        for split in ("train", "val")
    )
    assert (len(held), len(taught), asked & held) == (questions // 10, answers, set())
    assert len(sought) >= least
    assert "validation shares second texts" in summary
