"""Gemma 4's templates, which keep reasoning in a channel and tools' results inside the model's turn.

Transformers is the judge of the ids and the prompts, and TRL's copies of the templates of what is scored.
"""

import json
import re
from functools import cache

import pytest

import llmhip as api
from llmhip._base.errors import UserError
from llmhip._chat.encoder import ChatEncoder
from llmhip._chat.template import Chat
from llmhip._formats.record_shards import SCORED
from llmhip._tokenizers.hf_tokenizer import named_tokenizer
from tests.support.chats import (
    GEMMA4_TOKENS,
    save_gemma4_tokenizer,
    scored_texts,
    shipped_templates,
    turns,
    write_lines,
)
from tests.support.families import family_model
from tests.support.helpers import llmhip
from tests.support.llama_cpp import llama_cpp

SHIPPED = {name: source for name, source in shipped_templates().items() if name.startswith("gemma4")}
MARKED = {name: source for name, source in shipped_templates("_training").items() if name in SHIPPED}
SMALL, LARGE = "gemma4_v5", "gemma4_v10"  # the newest; only the large models' prompts have an empty channel
FIRST = ("gemma4_v2", "gemma4_v6")  # which give a tool's result a turn of its own
EMPTY = "<|channel>thought\n<channel|>"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "C1", "description": "Weather", "parameters": PARAMETERS}}]


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(*numbers, content="", **more):
    functions = {f"id{n}": {"name": f"C{n}", "arguments": {"city": "Lima"}} for n in numbers}
    calls = [{"id": id_, "type": "function", "function": each} for id_, each in functions.items()]
    return reply(content, tool_calls=calls, **more)


def result(number, content=None):
    return {"role": "tool", "content": content or f"T{number}", "tool_call_id": f"id{number}"}


def called(number):
    return f'<|tool_call>call:C{number}{{city:<|"|>Lima<|"|>}}<tool_call|>'


def thought(text):
    return f"<|channel>thought\n{text}\n<channel|>"


(Q1,), (Q2,) = turns("Q1"), turns("Q2")
PLAIN = turns("Q1", "A1", "Q2", "A2", system="Rule")
CALLS = [Q1, calling(1, 2), result(1), result(2), calling(3), result(3), reply("A1"), Q2, reply("A2")]
OWN_RESULTS = [Q1, calling(1, content="A1", tool_responses=[{"name": "C1", "response": {"sky": "T1"}}])]
REASONED = [Q1, calling(1, reasoning_content="R1"), result(1), reply("A2", reasoning_content="R2")]
REASONED += [Q2, reply("A3", reasoning_content="R3")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def with_template(name):
        folder = tmp_path_factory.mktemp(name)
        return save_gemma4_tokenizer(folder, SHIPPED[name]), ChatEncoder(named_tokenizer(str(folder)))

    return with_template


def records_of(encoder, *chat):
    every = [record.tokens for record in encoder.encode(Chat(*chat)).records]
    return [((tokens % SCORED).tolist(), (tokens >= SCORED).tolist()) for tokens in every]


def prompts_and_replies(tokenizer, records):
    """Each scored run's text, after the ids before it."""
    pairs = []
    for ids, scored in records:
        starts = [at for at in range(1, len(ids)) if scored[at] and not scored[at - 1]]
        pairs += zip([ids[:at] for at in starts], scored_texts((ids, scored), tokenizer), strict=True)
    return pairs


def prompts_of(tokenizer, messages, **options):
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    options |= {"add_generation_prompt": True, "return_dict": False}
    return [tokenizer.apply_chat_template(messages[:index], **options) for index in replies]


@pytest.mark.parametrize("name", MARKED)
def test_a_whole_chat_has_transformers_ids_and_trls_mask(name, model):
    tokenizer, encoder = model(name)
    variables = {"enable_thinking": EMPTY in tokenizer.decode(prompts_of(tokenizer, PLAIN)[0])}
    for messages in (PLAIN, CALLS, CALLS[:2], OWN_RESULTS):
        ((ids, scored),) = records_of(encoder, messages, TOOLS, variables)
        assert ids == tokenizer.apply_chat_template(messages, TOOLS, return_dict=False, **variables)
        marked = tokenizer.apply_chat_template(
            messages, TOOLS, chat_template=MARKED[name], return_assistant_tokens_mask=True, **variables
        )
        # TRL also scores the line end after a turn, which the model never writes.
        ends = [tokenizer.decode(ids[at - 1 : at + 1]) == "<turn|>\n" for at in range(len(ids))]
        assert scored == [bool(x and not end) for x, end in zip(marked["assistant_masks"], ends, strict=True)]


@pytest.mark.parametrize("name", SHIPPED)
def test_each_reply_is_scored_once_after_the_prompt_that_the_model_will_get(name, model):
    tokenizer, encoder = model(name)
    stop = "<turn|>" if name in FIRST else "<|tool_response>"
    opened = "<|channel>thought\n" * (name in (SMALL, LARGE))  # by the prompt after a tool's result
    thoughts = [thought("R1") + called(1) + stop, thought("R2").removeprefix(opened) + "A2<turn|>"]
    cases = [
        (PLAIN, ["A1<turn|>", "A2<turn|>"]),
        (CALLS, [called(1) + called(2) + stop, called(3) + stop, "A1<turn|>", "A2<turn|>"]),
        ([Q1, calling(1, content="A1"), result(1), reply("A2")], [f"{called(1)}A1{stop}", "A2<turn|>"]),
        (REASONED, [*thoughts, thought("R3") + "A3<turn|>"]),
        ([*REASONED[:3], reply("A2")], [thoughts[0], "<channel|>" * bool(opened) + "A2<turn|>"]),
    ]
    for messages, replies in cases:
        prompts = prompts_of(tokenizer, messages, tools=TOOLS, enable_thinking=REASONED[1] in messages)
        found = prompts_and_replies(tokenizer, records_of(encoder, messages, TOOLS))
        assert found == list(zip(prompts, replies, strict=True))
    assert tokenizer.convert_ids_to_tokens(encoder.stop_ids) == ["<eos>", "<turn|>", "<|tool_response>"]


@pytest.mark.parametrize("name", SHIPPED)
def test_results_that_a_reply_holds_are_not_scored(name, model):
    tokenizer, encoder = model(name)
    (record,) = records_of(encoder, OWN_RESULTS)
    assert scored_texts(record, tokenizer) == [called(1) + "<|tool_response>", "A1<turn|>"]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", LARGE])
@pytest.mark.parametrize("form", [thought("R1"), "<think>\nR1\n</think>\n\n", "R1</think>", "R1\n<channel|>"])
def test_reasoning_in_a_replys_text_is_the_same_as_under_its_key(name, form, model):
    """In training, and in a conversation, whose earlier replies are as the model wrote them."""
    tokenizer, encoder = model(name)
    keyed, tagged = (
        [Q1, first, *PLAIN[3:]] for first in (reply("A1", reasoning_content="R1"), reply(form + "A1"))
    )
    assert records_of(encoder, tagged) == records_of(encoder, keyed)
    assert encoder.encode_prompt(Chat(tagged[:3]))[0] == prompts_of(tokenizer, keyed)[1]


def test_an_unscored_part_stays_in_place_when_the_tags_change(model):
    tokenizer, encoder = model(SMALL)
    content = "<think>R1</think>\n\nA1\nB1\nA2"
    (record,) = records_of(encoder, [Q1, reply(content, unscored=[(content.index("B1"), len(content) - 3)])])
    assert scored_texts(record, tokenizer) == [thought("R1") + "A1\n", "\nA2<turn|>"]


def test_reasoning_after_the_empty_channel_is_refused(model):
    with pytest.raises(UserError, match="turns reasoning off"):
        records_of(model(LARGE)[1], REASONED, None, {"enable_thinking": False})


def test_a_chat_that_is_learned_whole_has_the_empty_channel_too(model):
    assert model(LARGE)[1].texts(Chat(turns("Q1", "A1")))[0][0].endswith(f"model\n{EMPTY}A1<turn|>\n")


@pytest.mark.parametrize("value", [{"sky": "é"}, [{"sky": "é"}]], ids=["object", "list"])
def test_a_result_that_the_template_cannot_write_becomes_json_text(value, model):
    tokenizer, encoder = model(SMALL)
    given, as_text = ([*CALLS[:2], result(1, x)] for x in (value, json.dumps(value, ensure_ascii=False)))
    ids, remarks = encoder.encode_prompt(Chat(given))
    assert ids == prompts_of(tokenizer, [*as_text, reply("")])[-1]
    assert "is written as JSON text" in remarks[0]


@pytest.mark.parametrize("name", [SMALL, LARGE])
def test_typed_tokens_stay_text_but_for_a_replys_own_call(name, model):
    tokenizer, encoder = model(name)

    def special_tokens(typed, in_reply):
        call = calling(1, reasoning_content="R1" + typed)
        call["tool_calls"][0]["function"]["arguments"]["city"] += typed
        messages = [
            *turns("Q1" + typed),
            call,
            result(1, "T1" + typed),
            reply("A1" + in_reply),
            Q2,
            reply("A2"),
        ]
        tokens = (tokenizer.convert_ids_to_tokens(ids) for ids, _ in records_of(encoder, messages))
        return [[token for token in each if token in GEMMA4_TOKENS] for each in tokens]

    framing = "<turn|><|turn><|tool_response><tool_response|><|think|>"
    assert special_tokens("".join(GEMMA4_TOKENS), framing) == special_tokens("", "")
    written = turns("Q1", called(1), "Q2", "A2")
    assert encoder.encode_prompt(Chat(written[:3]))[0] == prompts_of(tokenizer, written)[1]


ASKING = [*turns("Sky?"), calling(1), result(1), reply("Blue.")]


@pytest.fixture(scope="module")
def run(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    base, chats = folder / "base", folder / "chats.jsonl"
    tokenizer = save_gemma4_tokenizer(base, SHIPPED[LARGE])
    family_model("gemma4_text", vocab_size=len(tokenizer), max_position_embeddings=256, sliding_window=64,
                 final_logit_softcapping=30.0).save_pretrained(base)  # fmt: skip
    reasoned = turns("Why?", "<think>Hm.</think>So.", "And?", "<think>Ah.</think>No.")
    write_lines(
        chats, [turns("When?", "At nine.", "Where?", "Here."), reasoned, {"messages": ASKING, "tools": TOOLS}]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
        said = llmhip(
            "train", chats, "--init", base, "--threads", 1, "-x", 200, "-l", 0.003, "-o", folder / "run"
        )
        assert re.search("Split into one record for each reply.*: 3 records", said)
        yield str(folder / "run")


def test_a_model_learns_to_answer_to_think_and_to_call(run):
    def replies(*messages, **settings):
        with api.chat(run, temperature=0, **settings) as conversation:
            return ["".join(conversation.reply(message)) for message in messages]

    assert replies("When?", "Where?") == ["At nine.", "Here."]
    thinking = replies("Why?", "And?", chat_template_kwargs={"enable_thinking": True})
    assert thinking == [thought("Hm.") + "So.", thought("Ah.") + "No."]
    assert replies("Sky?", tools=TOOLS) + replies(ASKING[:3], tools=TOOLS) == [called(1), "Blue."]


def test_the_printed_command_gives_llama_cpp_the_prompt_that_was_trained_on(run, require_tool, tmp_path):
    said = llmhip("convert", run, tmp_path / "model.gguf")
    flags = re.search(r"llama-cli -m \S+(.*)", said)[1].split()
    with llama_cpp(require_tool("llama-server"), tmp_path / "model.gguf", *flags) as llama:
        prompt = llama.ask("/apply-template", messages=turns("When?"))["prompt"]
        assert prompt == f"<|turn>user\nWhen?<turn|>\n<|turn>model\n{EMPTY}"
        assert llama.chat(turns("When?"), 60) == ("At nine.", "stop")


def test_llama_cpp_finds_the_reasoning_and_the_call_in_its_replies(run, require_tool, tmp_path):
    llmhip("convert", run, tmp_path / "model.gguf")
    with llama_cpp(require_tool("llama-server"), tmp_path / "model.gguf") as llama:

        def answer(messages, thinks=False, **options):
            options |= {
                "temperature": 0,
                "max_tokens": 60,
                "chat_template_kwargs": {"enable_thinking": thinks},
            }
            return llama.ask("/v1/chat/completions", messages=messages, **options)["choices"][0]["message"]

        assert answer(turns("When?", "At nine.", "Where?"))["content"] == "Here."
        reasoned = answer(turns("Why?"), thinks=True)
        assert (reasoned["reasoning_content"].strip(), reasoned["content"]) == ("Hm.", "So.")
        (call,) = answer(ASKING[:1], tools=TOOLS)["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "C1",
            {"city": "Lima"},
        )
        assert answer(ASKING[:3], tools=TOOLS)["content"] == "Blue."
        shown = llama.greedy(
            llama.chat_tokens(ASKING[:1], tools=TOOLS, chat_template_kwargs={"enable_thinking": False}), 60
        )
        assert (shown["content"], shown["stop_type"]) == (called(1), "eos")
