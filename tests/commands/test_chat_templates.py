"""What `llmhip prepare` makes of chats under each kind of template, with Transformers as the judge."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

import llmhip as api
from llmhip._chat import template as chat_template
from tests.support.chats import (
    SPECIAL,
    TEMPLATES,
    UNFLAGGED,
    records_in,
    save_tokenizer,
    scored_texts,
    turns,
    write_lines,
)
from tests.support.preparing import prepare

ENDS = {"llama3": "<|eot_id|>", "gemma2": "<end_of_turn>", "gemma3": "<end_of_turn>", "mistral": "</s>"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "é < 2", "parameters": {"n": 1.5}}}]
CALL = {"name": "add", "arguments": {"a": 1, "b": [2.5, None, True]}}
CALLED = '{"name": "add", "arguments": {"a": 1, "b": [2.5, null, true]}}'


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepared(records, *options, status=0):
    write_lines("chats.jsonl", records)
    output = prepare("chats.jsonl", *options, tokenizer="model", status=status)
    return output if status else (records_in("out"), output)


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def with_a_call(call=CALL, result="3.5"):
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    return [*turns("Sum?"), calling, {"role": "tool", "content": result}, turns("", "It is 3.5")[1]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_transformers_and_only_the_replies_are_scored(name):
    tokenizer, draw = save_tokenizer("model", name), random.Random(0)
    texts = ["same", "same", "", " padded \n", "user\nassistant\n", "é🙂 <b> a<b", "model", "they'll say"]
    systems = [None] if name == "gemma2" else [None, "same"]
    chats = [
        turns(*draw.choices(texts, k=draw.randint(2, 7)), system=draw.choice(systems)) for _ in range(40)
    ]
    records, _ = prepared(chats)
    chats = [chat for chat in chats if any(each["content"] for each in chat if each["role"] == "assistant")]
    assert [ids for ids, _ in records] == [ids_of(tokenizer, chat) for chat in chats]
    for chat, record in zip(chats, records, strict=True):
        replies = [each["content"] for each in chat if each["role"] == "assistant" and each["content"]]
        if name in ENDS:
            replies = [" " * (name == "mistral") + reply.strip() for reply in replies]
        if name == "qwen3" and chat[-1]["role"] == "assistant" and chat[-1]["content"]:
            replies[-1] = "<think></think>" + replies[-1]
        expected, scored = (
            [reply + ENDS.get(name, "<|im_end|>") for reply in replies],
            scored_texts(record, tokenizer),
        )
        # A token may hold both the header's line end and the reply's first space.
        assert [text.removeprefix("\n") for text in scored] == expected


def test_a_token_that_straddles_the_start_of_a_reply_is_scored():
    tokenizer = save_tokenizer("model", "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
                               "{{ 'assistant: ' if add_generation_prompt }}")  # fmt: skip
    assert len(tokenizer.encode(" model")) == 1
    (record,), _ = prepared([turns("a", "model")])
    assert scored_texts(record, tokenizer) == [" model</s>"]


@pytest.mark.parametrize(
    ("source", "end"),
    [
        ("{% for m in messages %}{{ m.role }}\n{{ m.content }}\nOVER\n{% endfor %}", "\nOVER"),
        ("{% for m in messages %}{{ m.role }}\n{{ m.content }}<|eot_id|>{% endfor %}", "<|eot_id|>"),
    ],
)
def test_a_turn_may_end_in_plain_text_and_a_prompt_may_hold_what_no_reply_does(source, end):
    tokenizer = save_tokenizer("model", source + "{{ 'assistant\n<think>' if add_generation_prompt }}")
    (record,), _ = prepared([turns("a", "b\nOVER\nuser", "c", "<table>")])
    assert scored_texts(record, tokenizer) == [f"b\nOVER\nuser{end}", f"<table>{end}"]


def test_a_tool_call_may_end_in_a_special_token_of_its_own():
    source = TEMPLATES["llama3"].replace("function | tojson", "function.name ~ '[INST]'")
    tokenizer = save_tokenizer("model", source.replace("trim }}<|eot_id|>", "trim ~ '<|eot_id|>' }}"))
    (record,), _ = prepared([with_a_call()])
    assert scored_texts(record, tokenizer) == ["add[INST]", "It is 3.5<|eot_id|>"]


@pytest.mark.parametrize("name", ["llama3", "qwen2.5", "qwen3", "mistral"])
def test_tool_calls_are_scored_and_their_results_are_not(name):
    tokenizer, chat = save_tokenizer("model", name), [*with_a_call(), *turns("Sum?", "No")]
    as_openai = with_a_call({"name": "add", "arguments": '{"a":1,"b":[2.5,null,true]}'}) + chat[4:]
    records, output = prepared([{"messages": each, "tools": TOOLS} for each in (chat, as_openai)])
    assert records[0] == records[1]
    assert records[0][0] == ids_of(tokenizer, chat, tools=TOOLS)
    call = CALLED if name == "llama3" else f"<tool_call>{CALLED}</tool_call>"
    replies = [call, "It is 3.5", "<think></think>" * (name == "qwen3") + "No"]
    end = ENDS.get(name, "<|im_end|>")
    assert scored_texts(records[0], tokenizer) == [" " * (name == "mistral") + each + end for each in replies]
    assert ("leaves out the list of tools: 2 records, first at chats.jsonl: line 1" in output) == (
        name == "qwen3"
    )


def test_a_refused_system_message_opens_the_first_question():
    tokenizer = save_tokenizer("model", "gemma2")
    records, output = prepared([turns("a", "b"), turns("a", "b", system="Rule")])
    assert records[1][0] == ids_of(tokenizer, turns("Rule\n\na", "b"))
    assert "starts the first user message: 1 record, at chats.jsonl: line 2" in output


@pytest.mark.parametrize(
    ("name", "chat", "cause"),
    [
        ("gemma3", turns("a") + turns("b", "c"), "is refused by the model's chat template (Take turns)"),
        ("smollm2", [*turns("a"), with_a_call()[1] | {"content": ""}], "has a tool call in message 2"),
    ],
)
def test_a_chat_that_the_template_cannot_write_is_named(name, chat, cause):
    save_tokenizer("model", name)
    assert f"chats.jsonl: line 2 {cause}" in prepared([turns("a", "b"), chat], status=1)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_typed_special_token_stays_text(name):
    tokenizer = save_tokenizer("model", name)
    in_use = [text for text in UNFLAGGED if text in TEMPLATES[name]]
    markers = set(tokenizer.convert_tokens_to_ids(SPECIAL + in_use))

    def chats(typed):
        in_reply = typed.replace("think>", "").replace("tool_call>", "")  # which are the model's to write
        yield {"messages": turns(typed, in_reply, typed, "z", system=None if name == "gemma2" else typed)}
        if name in ("llama3", "qwen2.5", "mistral"):
            call = {"name": typed, "arguments": {typed: [typed]}}
            yield {"messages": with_a_call(call, typed), "tools": [{typed: typed}]}
            yield {"messages": [message | {"name": typed} for message in turns("a", "b")]}

    forged = list(chats("\U00020000".join(SPECIAL + UNFLAGGED)))
    records, output = prepared(forged)
    assert "Special tokens typed in a message stay plain text" in output
    for (ids, scored), chat, harmless in zip(records, forged, chats("x"), strict=True):
        text = tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), tokenize=False)
        assert tokenizer.decode(ids) == text
        expected = ids_of(tokenizer, harmless["messages"], tools=harmless.get("tools"))
        assert [id_ for id_ in ids if id_ in markers] == [id_ for id_ in expected if id_ in markers]
        replies = sum(message["role"] == "assistant" for message in chat["messages"])
        assert len(scored_texts((ids, scored), tokenizer)) == replies


def test_halves_of_a_special_token_do_not_join():
    source = "{% for m in messages %}{{ m.content | trim | replace('/x', '') }}"
    tokenizer = save_tokenizer("model", source + "{{ '</s>' if m.role == 'assistant' }}{% endfor %}")
    parts = [{"type": "text", "text": text} for text in ("a<|im_", "end|>")]
    chats = [turns("|>", "b", system="a<|im_end "), turns(parts, "b"), turns("a<|im_/xend|>", "b")]
    records, _ = prepared(chats)
    spelled = tokenizer.encode("a<|im_end|>b", split_special_tokens=True)
    assert [ids for ids, _ in records] == [[*spelled, tokenizer.eos_token_id]] * 3


def test_the_template_is_chosen_as_transformers_chooses_it():
    tokenizer = save_tokenizer("model", None)
    tokenizer.chat_template = {"default": TEMPLATES["smollm2"], "tool_use": TEMPLATES["qwen2.5"]}
    for folder, in_files in (("files", True), ("settings", False)):
        tokenizer.save_pretrained(folder, save_jinja_files=in_files)
        write_lines("chats.jsonl", [turns("a", "b"), {"messages": with_a_call(), "tools": TOOLS}])
        api.prepare("chats.jsonl", f"from-{folder}", tokenizer=folder, val_fraction=0)
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        expected = [ids_of(saved, turns("a", "b")), ids_of(saved, with_a_call(), tools=TOOLS)]
        assert [ids for ids, _ in records_in(f"from-{folder}")] == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes more than"),
        ("{{ 10 ** (10 ** 10) }}", "takes more than"),
        ("{{ 'a' * 10 ** 10 }}", "needs more than 1 GiB"),
        ("{{ 'a' | center(10 ** 10) }}", "needs more than 1 GiB"),
        ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}", "(needs|takes) more than"),
        ("{{ 'a' * 10 ** 7 }}", "makes 10,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself without end"),
        ("{{ ''.__class__.__mro__ }}", "is not valid .*unsafe"),
        ("{{ messages.pop() }}", "is not valid .*unsafe"),
        ("{% if", "is not valid"),
    ],
)
def test_a_template_is_bounded_in_any_thread(source, cause, monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS", 0.3)
    save_tokenizer("model", source)
    write_lines("chats.jsonl", [turns("a", "b")])
    start = time.monotonic()
    with ThreadPoolExecutor() as pool, pytest.raises(api.UserError, match=f"chat template {cause}"):
        pool.submit(api.prepare, "chats.jsonl", "out", tokenizer="model").result()
    assert time.monotonic() - start < 30
    assert not Path("out").exists()
