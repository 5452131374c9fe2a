"""`llmhip generate`, against Transformers on one prompt at a time."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.chats import TEMPLATES, save_chat_model, turns, write_lines
from tests.support.families import save_family
from tests.support.helpers import invoke, llmhip

ASKED = ["Who is there?", "Hi", "Say é🙂, and then a good deal more than that", "Why not?"]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate(*arguments):
    result = invoke("generate", "model", *arguments, "--tokens", 6)
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def greedy(model, tokenizer, ids):
    with torch.no_grad():
        for _ in range(6):
            ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    pieces = tokenizer.decode(ids[-6:], clean_up_tokenization_spaces=False)
    return "".join(c for c in pieces if c.isascii() and (c.isprintable() or c in "\n\t"))


def in_ascii(replies):
    """A random model writes broken characters, which each side drops in its own way."""
    return [each["reply"].encode("ascii", "ignore").decode() for each in replies]


def test_chats_get_transformers_replies_in_order():
    model, tokenizer = save_chat_model("model", TEMPLATES["smollm2"])
    chats = [turns(text) for text in ASKED] + [turns("Hi", "Hello", "And?")]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    replies = generate("chats.jsonl", "--temperature", 0, "--past-end", "-b", 3)
    prompts = [tokenizer.apply_chat_template(x, add_generation_prompt=True, return_dict=False) for x in chats]
    assert in_ascii(replies) == [greedy(model, tokenizer, ids) for ids in prompts]
    assert [each["prompt"] for each in replies] == [*ASKED, "And?"]


def test_a_model_with_no_template_continues_each_prompt():
    model, tokenizer = save_family("model", "llama")
    Path("model/chat_template.jinja").unlink()
    Path("prompts.txt").write_text("\n".join(ASKED))
    replies = generate("prompts.txt", "--temperature", 0, "--past-end")
    assert in_ascii(replies) == [greedy(model, tokenizer, tokenizer.encode(text)) for text in ASKED]


def test_a_seed_gives_the_same_replies_in_any_batch_and_each_prompt_its_own():
    save_family("model", "llama")
    Path("prompts.txt").write_text("Hi\n" * 5)
    alone, together = (
        generate("prompts.txt", "--seed", 1, "--temperature", 2, "-b", size) for size in (1, 4)
    )
    assert alone == together
    assert len({each["reply"] for each in alone}) == 5


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.txt", "\ufeffHi \r\n\r\nWhy not?\r\n", None),
        ("p.jsonl", '{"prompt": "Hi", "label": 0}\n\n{"prompt": "Why not?", "label": 1}', None),
        ("p.json", '["Hi", "Why not?"]', None),
        ("p.jsonl", '{"text": "Hi"}\n{"text": "Why not?"}', None),
        ("p.csv", "Our questions\n\nid;Question\n1;Hi\n;\n2;Why not?\n", None),
        ("p.csv", "question,answer\nHi,\nWhy not?,So\n", "So"),
        ("p.jsonl", '{"instruction": "Hi"}\n{"instruction": "Why not?", "output": "So"}', "So"),
        (
            "p.jsonl",
            "\n".join(json.dumps({"messages": x}) for x in (turns("Hi"), turns("Why not?", "So"))),
            "So",
        ),
    ],
)
def test_prompts_may_come_in_any_shape(name, text, expected):
    save_family("model", "llama")
    Path(name).write_text(text)
    Path("clean.txt").write_text("Hi\nWhy not?\n")
    replies = generate(name, "--temperature", 0)
    assert [each.pop("expected", None) for each in replies] == [None, expected]
    assert replies == generate("clean.txt", "--temperature", 0)


def test_a_row_with_no_prompt_is_named():
    save_family("model", "llama")
    Path("p.csv").write_text("id,prompt\n1,\n2,Hi\n")
    write_lines("p.jsonl", [turns(system="Be brief.")])
    result = invoke("generate", "model", "p.csv", "p.jsonl", "--tokens", 1)
    assert "Skipped 2 records with no prompt, such as p.csv: line 2." in result.stderr
    assert json.loads(result.stdout)["prompt"] == "Hi"


def test_a_tool_call_is_an_expected_reply():
    save_chat_model("model", TEMPLATES["qwen2.5"])
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    write_lines("p.jsonl", [[*turns("Add"), {"role": "assistant", "content": None, "tool_calls": calls}]])
    result = invoke("generate", "model", "p.jsonl", "--tokens", 1)
    assert json.loads(result.stdout)["expected_tool_calls"] == calls
    assert "Ignored other" not in result.stderr


def test_a_records_own_system_message_comes_before_the_option():
    save_family("model", "llama")
    write_lines(Path("own.jsonl"), [[{"role": "system", "content": "Be brief."}, *turns("Hi")]])
    Path("bare.txt").write_text("Hi")
    own = generate("own.jsonl", "--temperature", 0, "--system", "Be long.")
    assert own == generate("bare.txt", "--temperature", 0, "--system", "Be brief.")
    assert own != generate("bare.txt", "--temperature", 0, "--system", "Be long.")


def test_a_terminal_obeys_nothing_in_a_line():
    save_family("model", "llama")
    Path("p.jsonl").write_text(json.dumps({"prompt": "é\x1b\x9b\u2028"}))
    assert r'"prompt": "é\u001b\u009b\u2028"' in invoke("generate", "model", "p.jsonl", "--tokens", 1).stdout


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "\n\n", "p.txt: holds no prompt"),
        ("p.txt", "Hi\n" + "~" * 99, "p.txt: line 2 takes 101 tokens, but the context window holds 64."),
        ("p.jsonl", '{"ask": "Hi"}', "p.jsonl: line 1 has no column 'prompt',"),
    ],
)
def test_a_bad_prompt_is_named_before_any_is_answered(name, text, message):
    save_family("model", "llama")
    Path(name).write_text(text)
    assert llmhip("generate", "model", name, status=1).startswith(f"error: {message}")
