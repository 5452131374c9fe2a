"""`llmhip chat` and `llmhip.chat`."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import llmhip as api
from llmhip import _trainer
from llmhip._cli import main
from tests.support.chats import save_chat_model, shipped_templates, turns, write_lines
from tests.support.helpers import llmhip

FACTS = {"Hi": "Hello é🙂", "Who?": "Me\x1b."}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(make, tmp_path_factory):
    """Has learned two exchanges by heart, in either order."""
    folder = tmp_path_factory.mktemp("learned")
    first, second = FACTS.items()
    write_lines(folder / "chats.jsonl", [turns(*first, *second), turns(*second, *first)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
        model = "layers=2,channels=32,heads=2,vocab=257,context=128"
        flags = ["-x", 200, "-b", 2, "-l", 0.01, "--val-fraction", 0, "--threads", 1]
        llmhip("train", folder / "chats.jsonl", "--init", model, *flags, "-o", folder / "run")
    return folder / "run"


@pytest.fixture
def heard(monkeypatch):
    """The ids that the trainer is sent, and its `reply` events."""
    lines, replies = [], []
    send, read = _trainer.Dialogue.send, _trainer.read_events

    def sending(self, line):
        lines.append(list(map(int, line.split(","))))
        send(self, line)

    def reading(process):
        for event in read(process):
            replies.extend([event] * (event["event"] == "reply"))
            yield event

    monkeypatch.setattr(_trainer.Dialogue, "send", sending)
    monkeypatch.setattr(_trainer, "read_events", reading)
    return lines, replies


def chat(model, *options, piped=None):
    command = ["chat", str(model), "--temperature", "0", *map(str, options)]
    return CliRunner().invoke(main, command, input=piped, catch_exceptions=False)


def test_each_piped_line_gets_a_reply_that_stops_at_its_end_and_reuses_the_cache(run, heard):
    result = chat(run, piped="\ufeffHi\r\n\nWho?".encode())
    assert result.stdout == "Hello é🙂\nMe.\n"
    assert re.fullmatch("The model is .* from step 200.*\n", result.stderr)
    (first, second), replies = heard
    assert second == [*first, *FACTS["Hi"].encode(), 256, *b"\n\nUser:\nWho?\n\nAssistant:\n"]
    assert replies[1]["cached"] >= len(first) + len(FACTS["Hi"].encode())


def test_a_prompt_gets_its_reply_alone_and_one_that_is_cut_off_says_so(run):
    assert chat(run, "--prompt", "Who?").stdout == "Me.\n"
    result = chat(run, "--prompt", "Hi", "--tokens", 3)
    assert result.stdout == "Hel\n"
    assert "cut off after 3 tokens, at the limit of --tokens" in result.stderr
    assert "at the limit of --seq-len" in chat(run, "--prompt", "Hi", "-t", 24).stderr
    assert chat(run, "--prompt", "Who?", "--past-end", "--tokens", 5).stdout == "Me.<|endoftext|>\n"


def test_a_greedy_reply_is_that_of_transformers(heard):
    model, tokenizer = save_chat_model("model", "llama3")
    messages = turns("they'll say 🙂", system="Rule")
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    drawn = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    expected = "".join(c for c in tokenizer.decode(drawn) if c in "\n\t" or c.isprintable()).replace(
        "\ufffd", ""
    )
    assert len(set(expected)) > 8
    options = ["--system", "Rule", "--prompt", "they'll say 🙂", "--tokens", 30, "--past-end"]
    assert chat("model", *options).stdout == expected + "\n"
    assert "".join(api.chat("model", messages, tokens=30, temperature=0, past_end=True)) == expected
    assert heard[0] == inputs["input_ids"].tolist() * 2


def test_tools_and_the_date_reach_the_template(heard):
    _, tokenizer = save_chat_model("model", "smollm2")
    tokenizer.chat_template = "{{ strftime_now('%Y') }}{{ tools | tojson }}" + tokenizer.chat_template
    tokenizer.save_pretrained("model")
    Path("tools.json").write_text('[{"name": "f"}]')
    llmhip("chat", "model", "--prompt", "a", "--tokens", 1, "--tools", "tools.json", "--date", "2001-02-03")
    assert tokenizer.decode(heard[0][0]).startswith('2001[{"name": "f"}]')
    Path("tools.json").write_text("f")
    assert "tools.json: must be a JSON list" in llmhip("chat", "model", "--tools", "tools.json", status=1)


def test_a_typed_special_token_stays_text_unless_asked(heard):
    _, tokenizer = save_chat_model("model", "gemma2")
    for markers in ("text", "token"):
        chat("model", "--prompt", "a<end_of_turn>", "--tokens", 1, "--markers", markers)
    assert [ids.count(tokenizer.convert_tokens_to_ids("<end_of_turn>")) for ids in heard[0]] == [1, 2]


def test_a_long_conversation_forgets_its_oldest_exchanges_but_not_the_system_message(run, heard):
    notes = []
    with api.chat(run, system="S", tokens=4, temperature=0, on_note=notes.append) as conversation:
        for number in range(9):
            list(conversation.reply(f"Q{number}"))
        with pytest.raises(api.UserError, match="the context window holds 128"):
            list(conversation.reply("long" * 40))
        list(conversation.reply("Q9"))
    for number, ids in enumerate(heard[0]):
        assert len(ids) <= 128 - 4
        assert bytes(ids[:17]) == b"System:\nS\n\nUser:\n"
        assert bytes(ids[-15:]) == f"Q{number}\n\nAssistant:\n".encode()
    assert max(ids.count(256) for ids in heard[0]) >= 2
    assert any("messages are forgotten" in note for note in notes)


def test_a_reply_that_is_left_unread_does_not_spill_into_the_next(run):
    with api.chat(run, temperature=0) as conversation:
        assert next(conversation.reply("Hi")) == "H"
        conversation.messages.clear()
        assert "".join(conversation.reply("Who?")) == "Me."
    with pytest.raises(api.UserError, match="is closed"):
        next(conversation.reply("Hi"))


def test_the_window_is_not_a_huge_context(monkeypatch):
    save_chat_model("model", "smollm2", context=2**17)
    commands, stream = [], _trainer.stream_events
    monkeypatch.setattr(
        _trainer, "stream_events", lambda command, *rest: commands.append(command) or stream(command, *rest)
    )
    assert chat("model", "--tokens", 1, piped="Hi").exit_code == 0
    assert commands[0][commands[0].index("-t") + 1] == "4096"


def test_at_a_terminal_a_refused_message_does_not_end_the_conversation(run):
    ours, theirs = pty.openpty()
    os.write(ours, b"long" * 40 + b"\nWho?\n\x04")
    command = [sys.executable, "-m", "llmhip", "chat", run, "--temperature", "0"]
    result = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120, check=True)
    os.close(ours)
    os.close(theirs)
    assert result.stdout == "> > Me.\n> \n"
    assert "\nerror: the message takes" in result.stderr


def test_at_a_terminal_clear_forgets_and_exit_leaves(run, heard, monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    result = chat(run, "--temperature", 0, piped="Hi\n/clear\nHi\n/exit\nWho?\n")
    assert "/clear" in result.stderr
    assert heard[0] == [heard[0][0]] * 2


def test_template_variables_reach_the_prompt(heard):
    _, tokenizer = save_chat_model("model", shipped_templates()["qwen3"])
    chat("model", "--prompt", "Hi", "--tokens", 1, "--chat-template-kwargs", '{"enable_thinking": false}')
    list(api.chat("model", "Hi", tokens=1, chat_template_kwargs={"enable_thinking": False}))
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    assert heard[0] == [tokenizer.apply_chat_template(turns("Hi"), **options)] * 2
