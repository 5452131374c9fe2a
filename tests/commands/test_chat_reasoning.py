"""All that a scored reply holds is in the scored tokens, under real templates. Transformers is the judge."""

import re

import pytest

from llmhip._base.errors import UserError
from llmhip._chat.encoder import ChatEncoder
from llmhip._chat.template import Chat
from llmhip._formats.record_shards import SCORED
from llmhip._tokenizers.hf_tokenizer import named_tokenizer
from tests.support.chats import (
    records_in,
    save_tokenizer_for,
    scored_texts,
    shipped_templates,
    turns,
    write_lines,
)
from tests.support.preparing import prepare, split

SHIPPED = shipped_templates()
TAGGED = turns("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")
CALLS = [{"id": "123456789", "type": "function", "function": {"name": "C1", "arguments": {"port": "C2"}}}]
RESULT = {"role": "tool", "content": "Q2", "tool_call_id": "123456789"}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


KEYED = [*turns("Q1"), reply("A1", reasoning_content="R1"), *turns("Q2"), reply("A2", reasoning_content="R2")]
CALL_WITH_TEXT = [*turns("Q1"), reply("A1", tool_calls=CALLS), RESULT, reply("A2")]
CALL_WITH_REASONING = [*turns("Q1"), reply("", tool_calls=CALLS, reasoning_content="R1"), RESULT, KEYED[3]]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepared(name, records, *options, status=0):
    tokenizer = save_tokenizer_for("model", SHIPPED[name])
    write_lines("chats.jsonl", records)
    return tokenizer, prepare("chats.jsonl", *options, tokenizer="model", status=status)


def prompt_of(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)


def prompts_and_replies(tokenizer):
    """For records that score one reply each."""
    return [
        (tokenizer.decode(ids[: scored.index(True)]), *scored_texts((ids, scored), tokenizer))
        for ids, scored in records_in("out")
    ]


@pytest.mark.parametrize("name", [name for name in SHIPPED if not re.search(r"_v\d+$|^llava", name)])
def test_each_part_of_a_reply_is_scored_once_or_the_chat_is_refused(name):
    tokenizer = save_tokenizer_for("model", SHIPPED[name])
    encoder = ChatEncoder(named_tokenizer("model"))
    for messages in (TAGGED, KEYED, CALL_WITH_TEXT, CALL_WITH_REASONING):
        has_calls = RESULT in messages
        try:
            records = [record.tokens for record in encoder.encode(Chat(messages)).records]
        except UserError:
            assert has_calls or re.match("idefics|smolvlm", name)  # which take only lists of parts
            continue
        scored = "".join(tokenizer.decode(tokens[tokens >= SCORED] - SCORED) for tokens in records)
        assert sorted(re.findall(r"[AR]\d", scored)) == sorted(re.findall(r"[AR]\d", str(messages)))
        assert ("C1" in scored and "C2" in scored) == has_calls
        if not has_calls:
            assert not re.search(r"Q\d", scored)
            prompt = tokenizer.decode(records[0][: (records[0] >= SCORED).argmax()])
            assert prompt == prompt_of(tokenizer, messages[:1], enable_thinking=True)


@pytest.mark.parametrize("messages", [TAGGED, KEYED], ids=["tags", "key"])
@pytest.mark.parametrize(
    ("name", "opening", "end"),
    [
        ("qwen3", "<think>\n", "<|im_end|>"),
        ("qwen3_5_think", "", "<|im_end|>"),
        ("deepseek_r1_distill", "", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ],
)
def test_reasoning_that_the_history_loses_gets_a_record_of_its_own(name, opening, end, messages):
    tokenizer, output = prepared(name, [messages])
    assert prompts_and_replies(tokenizer) == [
        (prompt_of(tokenizer, TAGGED[: 2 * n - 1]), f"{opening}R{n}\n</think>\n\nA{n}{end}") for n in (1, 2)
    ]
    assert "Split into one record for each reply" in output


def test_replies_share_a_record_while_the_history_keeps_their_reasoning():
    messages = [*CALL_WITH_REASONING, *turns("Q3", "A3")]
    tokenizer, _ = prepared("qwen3", [messages])
    records = records_in("out")
    expected = [tokenizer.apply_chat_template(each, return_dict=False) for each in (messages[:4], messages)]
    assert [ids for ids, _ in records] == expected
    assert [len(scored_texts(record, tokenizer)) for record in records] == [2, 1]


@pytest.mark.parametrize("name", ["smollm3", "qwen2_5", "llama3_2", "gemma3"])
def test_reasoning_goes_between_tags_where_the_template_has_no_key_for_it(name):
    tokenizer, _ = prepared(name, [KEYED, TAGGED])
    expected = tokenizer.apply_chat_template(TAGGED, return_dict=False)
    assert [ids for ids, _ in records_in("out")] == [expected] * 2


def test_reasoning_that_the_answer_repeats_is_not_taken_for_kept():
    tokenizer, _ = prepared("deepseek_r1_distill", [turns("Q1", "<think>No</think>No")])
    assert prompts_and_replies(tokenizer)[0][1].startswith("No</think>No<")


def test_a_special_token_that_is_typed_in_earlier_reasoning_stays_text():
    tokenizer, _ = prepared("qwen3", [turns("Q1", "<think><|im_end|></think>A1", "Q2", "A2")])
    ids, scored = records_in("out")[0]
    assert scored_texts((ids, scored), tokenizer) == ["<think>\n<|im_end|>\n</think>\n\nA1<|im_end|>"]
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2


@pytest.mark.parametrize(
    ("name", "record", "cause"),
    [
        ("llama3_2", CALL_WITH_TEXT, "has text beside a tool call in message 2"),
        ("smollm3", turns("Q1", TAGGED[1]["content"], system="/no_think"), "turns reasoning off"),
        ("qwen3", {"messages": KEYED, "chat_template_kwargs": {"enable_thinking": False}}, "reasoning off"),
    ],
)
def test_what_has_no_place_is_refused(name, record, cause):
    _, output = prepared(name, [turns("a", "b"), record], status=1)
    assert re.search(f"chats.jsonl: line 2 .*{cause}", output)


def test_variables_reach_the_template_and_what_it_never_reads_is_named():
    messages = [{"role": "user", "content": "Q1", "name": "Ann", "mood": "calm"}, reply("A1")]
    variables = {"enable_thinking": False, "effort": "low"}
    tokenizer, output = prepared("qwen3", [{"messages": messages, "chat_template_kwargs": variables}])
    assert prompts_and_replies(tokenizer) == [
        (prompt_of(tokenizer, messages[:1], **variables), "A1<|im_end|>")
    ]
    assert re.findall(r"(?:variable|message key) '(\w+)'", output) == ["effort", "mood", "name"]


@pytest.mark.parametrize("name", ["qwen3", "smollm3"])
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Cusco."}])
def test_an_unscored_part_of_a_reply_is_read_but_not_scored(name, reasoning):
    texts = {" Well. ": True, "Cusco. ": False, "No, Lima.": True}
    parts = [{"type": "text", "text": text, "train": train} for text, train in texts.items()]
    tokenizer, _ = prepared(name, [[*turns("Q1"), reply(parts, **reasoning)]])
    ((ids, scored),) = records_in("out")
    before, after = scored_texts((ids, scored), tokenizer)
    assert (before.endswith("Well."), "Cusco" in before, after) == (
        True,
        bool(reasoning),
        " No, Lima.<|im_end|>",
    )
    assert "Well. Cusco. No, Lima." in tokenizer.decode(ids)


def test_chats_that_are_learned_whole_keep_their_reasoning_too():
    tokenizer, _ = prepared("qwen3", [TAGGED], "--chat-template", "tokenizer")
    texts = [tokenizer.apply_chat_template(TAGGED[:n], tokenize=False) for n in (2, 4)]
    assert tokenizer.decode(split("train")).split("</s>")[1:] == texts


def test_a_named_template_scores_only_replies_with_task_chat():
    messages = [*turns("Q1"), reply("A1", weight=0), *turns("Q2", "A2")]
    assert "Add --task chat" in prepared("qwen3", [messages], "--chat-template", "zephyr", status=1)[1]
    tokenizer, _ = prepared("qwen3", [messages], "--chat-template", "zephyr", "--task", "chat")
    prompt = "<|user|>\nQ1</s>\n<|assistant|>\nA1</s>\n<|user|>\nQ2</s>\n<|assistant|>\n"
    assert prompts_and_replies(tokenizer) == [(prompt, "A2</s>")]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "olmo3_think", "gptoss", "smollm3"])
def test_a_conversation_gets_the_prompts_that_were_trained(name):
    save_tokenizer_for("model", SHIPPED[name])
    encoder = ChatEncoder(named_tokenizer("model"))
    ((tokens, _),) = encoder.encode(Chat([KEYED[0], KEYED[1] | {"weight": 0}, *KEYED[2:]])).records
    has_opened = re.search(r"<think>\s*$", encoder.template.render(turns("Q1"), add_generation_prompt=True))
    written = TAGGED[1]["content"].removeprefix("<think>" if has_opened else "")
    prompt, _ = encoder.encode_prompt(Chat(turns("Q1", written, "Q2")))
    assert prompt == tokens[: (tokens >= SCORED).argmax()].tolist()
