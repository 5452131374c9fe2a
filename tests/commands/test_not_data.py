"""Settings, and the files of runs and models, are never taken for training data."""

import json
from pathlib import Path

import pytest

from tests.support.chats import records_in, save_chat_model, turns, write_lines
from tests.support.helpers import llmhip
from tests.support.preparing import documents, prepare, write


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.yml", "base_model: m\ndatasets:\n  - path: d\n", "for Axolotl, not training data. Give the data"),
        ("a.yaml", "### model\nmodel_name_or_path: m\nstage: sft\n", "for LLaMA-Factory"),
        (
            "a.YML",
            "task: llm-sft\nbase_model: m\n",
            "for autotrain, not training data. Give it with --config",
        ),
        ("a.toml", 'init = "gpt2"\nlearning-rate = 1e-4\n', "for llmhip"),
        ("a.yml", "steps: 3\n", "looks like a settings file"),
        ("a.ini", "[train]\nsteps = 3\n", "looks like a settings file"),
        ("a.json", '{"model_name_or_path": "m", "stage": "sft"}', "for LLaMA-Factory"),
    ],
)
def test_a_settings_file_is_named_for_what_it_is(name, content, told):
    write({name: content})
    assert told in prepare(name, status=1)
    assert told in llmhip("train", name, "--init", "./not-opened", "-o", "run", status=1)
    assert not Path("run").exists()
    prepare(name, "--format", "text")
    assert documents() == [content]


def test_many_yaml_files_are_a_corpus():
    write({"a.yml": "a: 1", "b.yml": "b: 2"})
    prepare("*.yml")
    assert documents() == ["a: 1", "b: 2"]


@pytest.mark.parametrize("out", ["run", "."])
def test_a_run_and_its_exports_are_not_among_the_data_beside_them(out, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    save_chat_model(model, "smollm2")
    write_lines("chats.jsonl", [turns("a", "b"), turns("c", "d")])
    options = ["--init", model, "--lora", 8, "-o", out, "-x", 1, "--val-fraction", 0, "--device", "cpu"]
    llmhip("train", ".", *options, "--export", "adapter")
    assert len(records_in(f"{out}/data")) == 2
    llmhip("convert", out, "adapter", "--adapter")
    llmhip("convert", out, "whole")
    llmhip("train", ".", *options, "--export", "adapter")  # which finds the same data again

    write_lines("more.jsonl", [{"text": "more"}])
    Path("chats.jsonl").unlink()
    for inputs in (["."], ["**/*.txt", "**/*.json*"], sorted({out, "adapter", "whole", "more.jsonl"})):
        prepare(*inputs, "--column", "text")
        assert documents() == ["more"]


@pytest.mark.parametrize(
    ("readme", "is_data"),
    [
        ("My notes", True),
        ("---\ntitle: Notes\n---\nlibrary_name: x", True),
        ("---\nlicense: mit\nlibrary_name: transformers\n---\nA model", False),
    ],
)
def test_a_readme_beside_a_model_is_data_unless_it_is_a_model_card(readme, is_data):
    write({"m/vocab.json": "{}", "m/merges.txt": "a b", "m/notes.txt": "note", "m/README.md": readme})
    prepare("m")
    assert len(documents()) == 1 + is_data


def test_data_in_a_models_folder_is_read_if_that_is_named():
    write({"m/vocab.json": json.dumps({"text": "x"}), "m/merges.txt": "a b", "m/notes.txt": "note"})
    assert "Skipped 2 of a run's or a model's own files" in prepare("m")
    assert documents() == ["note"]
    assert "found no text. Skipped 1 of a run's or a model's own" in prepare("m/merges.txt", status=1)
