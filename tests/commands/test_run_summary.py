"""What `llmhip train` says of epochs, and at the end."""

import json
import re
from pathlib import Path

import pytest

import llmhip as api
from llmhip._base.terminal import printable
from llmhip._train import replies
from tests.support.families import save_family
from tests.support.helpers import llmhip

TEXT_JOB = "train a.txt --init layers=1,channels=8,heads=1,vocab=257,context=8 -t 8 -o run"
QUESTIONS = [f"What is {n} and {n}?" for n in range(6)]
CHAT_JOB = "train data.jsonl --init base -l 1e-2 --precision fp32"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


def run(command):
    return llmhip(*command.split())


def losses(kind):
    events = map(json.loads, Path("run/events.log").read_text().splitlines())
    return [f"{event['loss']:.4f}" for event in events if event["event"] == kind]


def test_epochs_and_losses_are_those_of_the_whole_run():
    Path("a.txt").write_text("abcdefgh" * 20)  # 160 targets after the start token: 10 steps of 2 x 8
    Path("b.txt").write_text("hgfedcba" * 4)
    output = run(f"{TEXT_JOB} --val-data b.txt -b 2 -x 5")
    assert "5 steps of 16 tokens (0.5 epochs) at" in output
    assert re.search(r"^Trained 5 steps in \d+\.\d s: 0.5 epochs\.$", output, re.M)

    output = run("train -o run -b 4 -x 15")
    headings = re.findall(r"^epoch (.*)\nstep (\d+)", output, re.M)
    assert headings == [("1", "6"), ("2", "8"), ("3", "13")]
    assert "15 steps of 32 tokens (2.5 epochs), going on" in output
    assert re.search(r"^Trained 10 more steps in .*: 2.5 epochs in all\.$", output, re.M)
    assert f"The training loss went from {losses('step')[0]} to {losses('step')[-1]}." in output
    assert f"The validation loss went from {losses('val')[0]} to {losses('val')[-1]}." in output
    assert "replies" not in output
    assert "Trained" not in run("train -o run")


def write_data(shape):
    save_family("base", "llama", size="aligned", max_position_embeddings=128)
    Path("data.jsonl").write_text("".join(json.dumps({"prompt": each, **shape}) + "\n" for each in QUESTIONS))


def shown(label, output):
    return re.findall(rf"^  {label}: +(.*?)(?: ?\[\.\.\.\])?$", output, re.M)


def generated(model, prompts):
    answers = api.generate(model, prompts, tokens=40, temperature=0, precision="fp32", on_note=len)
    return [printable(" ".join(each["reply"].split())) for each in answers]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [({"completion": "Even."}, ""), ({"chosen": "Even.", "rejected": "Odd."}, "--lora 2 --base-bits 4")],
    ids=["chats", "preferences"],
)
def test_the_replies_are_those_of_the_first_model_and_of_the_kept_one(shape, flags):
    write_data(shape)
    output = run(f"{CHAT_JOB} {flags} --val-fraction 0 -x 12 -o run")
    assert "prompts that it was trained on" in output
    prompts = shown("Prompt", output)
    assert len(set(prompts) & set(QUESTIONS)) == 3
    run(f"{CHAT_JOB} {flags} --val-fraction 0 -x 0 -o start")
    before, after = generated("start", prompts), generated("run", prompts)
    assert (shown("Before", output), shown("After", output)) == (before, after)
    assert before != after

    Path("held.jsonl").write_text(json.dumps({"prompt": prompts[0] + "!", **shape}))
    output = run(f"{CHAT_JOB} --init run --val-data held.jsonl -x 1 -o next")
    assert "prompts that it was not trained on" in output
    assert bool(re.search(r"^Its accuracy is [\d.]+\.$", output, re.M)) == ("chosen" in shape)
    assert shown("Before", output) == generated("run", [prompts[0] + "!"])


@pytest.mark.parametrize("is_chat", [True, False])
def test_the_prompt_is_shown_as_the_user_wrote_it(is_chat):
    write_data({})
    Path("base/chat_template.jinja").write_text(
        "<s>system\nBe kind.</s>{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    question = "Dear reader\nis it so?"
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", question)]
    prompt = [{"role": role, "content": text} for role, text in turns] if is_chat else question
    Path("data.jsonl").write_text(json.dumps({"prompt": prompt, "chosen": "Yes", "rejected": "No"}))
    output = run(f"{CHAT_JOB} --task dpo -x 1 -o run {'' if is_chat else '--chat-template none'}")
    assert [each.removeprefix("<s>") for each in shown("Prompt", output)] == [question.replace("\n", " ")]


@pytest.mark.parametrize(
    ("error", "note"), [(MemoryError("no room"), "no room"), (KeyboardInterrupt, "skipped")]
)
def test_the_replies_cannot_fail_a_run(monkeypatch, error, note):
    def fail(*_):
        raise error

    write_data({"completion": "Even."})
    monkeypatch.setattr(replies, "replies_to", fail)
    assert re.search(rf"{note}.*\n  To chat:", run(f"{CHAT_JOB} -x 1 -o run"))
    assert note not in run(f"{CHAT_JOB} -x 1 -o other --json")
