"""An embedder's prompts and other settings mean what they do in sentence-transformers, and are never lost."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import llmhip as api
from tests.support.chats import write_lines
from tests.support.families import save_family
from tests.support.helpers import llmhip
from tests.support.pair_data import pairs_in

PROMPTS = {"query": "ask: ", "document": "tell: ", "topic": "about "}
FIRST = [f"where is {name}?" for name in ("he", "she", "it", "that")]
SECOND = [f"on shelf {number}" for number in range(4)]
GENERAL, READING = "model/config_sentence_transformers.json", "model/sentence_bert_config.json"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    write_lines("pair.jsonl", [{"anchor": a, "positive": b} for a, b in zip(FIRST, SECOND, strict=True)])
    write_lines("pair-score.jsonl", [{"text1": FIRST[i], "text2": SECOND[i], "score": i} for i in range(4)])
    Path("texts.txt").write_text("\n".join(FIRST))


def save(*more, pooling=None, **settings):
    """To ./model. Returns it as sentence-transformers loads it."""
    _, tokenizer = save_family("base", "qwen3")
    tokenizer.chat_template, tokenizer.pad_token = None, "</s>"
    tokenizer.save_pretrained("base")
    Path("base/chat_template.jinja").unlink(missing_ok=True)
    modules = [Transformer("base", max_seq_length=32), Pooling(66, **pooling or {}), *more]
    SentenceTransformer(modules=modules, device="cpu", **settings).save("model", create_model_card=False)
    return theirs("model")


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def train(*flags, task="pair", status=0):
    command = f"train {task}.jsonl --task {task} --init model --val-fraction 0 --threads 1 -x 2 -o run"
    return llmhip(*command.split(), *flags, status=status)


def update(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def move_module(index, **entry):
    modules = json.loads(Path("model/modules.json").read_text())
    modules[index] |= entry
    Path("model/modules.json").write_text(json.dumps(modules))


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def settings_of(model):
    return model.prompts, model.default_prompt_name, model.similarity_fn_name, model[1].get_config_dict()


def test_texts_get_the_default_prompt_or_the_named_one():
    model = save(prompts=PROMPTS, default_prompt_name="topic")
    assert_close(api.embed("model", FIRST), model.encode(FIRST))
    assert_close(api.embed("model", FIRST, prompt_name="document"), model.encode_document(FIRST))
    printed = llmhip("embed", "model", "texts.txt", "--prompt-name", "query").splitlines()
    assert_close(list(map(json.loads, printed)), model.encode_query(FIRST))
    assert "only query, document, topic" in llmhip(
        "embed", "model", "texts.txt", "--prompt-name", "x", status=2
    )


@pytest.mark.parametrize(
    ("task", "settings", "names"),
    [
        ("pair", {"prompts": PROMPTS, "default_prompt_name": "topic"}, ["query", "document"]),
        ("pair", {"prompts": {"query": "ask: "}}, ["query", "document"]),
        ("pair", {"prompts": {"topic": "about "}, "default_prompt_name": "topic"}, [None, None]),
        ("pair-score", {"prompts": PROMPTS, "default_prompt_name": "topic"}, [None, None]),
    ],
    ids=["both", "for queries", "a default alone", "scored"],
)
def test_pairs_are_trained_as_they_will_be_encoded(task, settings, names):
    model = save(**settings)

    def ids(text, name):
        prompt = model.prompts[name or model.default_prompt_name]
        return model.preprocess([text], prompt=prompt)["input_ids"][0].tolist()

    expected = [
        [ids(first, names[0]), ids(second, names[1])] for first, second in zip(FIRST, SECOND, strict=True)
    ]
    assert "the prompt '" in train(task=task)
    api.prepare(f"{task}.jsonl", "data", task=task, tokenizer="model")
    for folder in ("run/data", "data"):
        assert [texts for texts, *_ in pairs_in(folder)] == expected


@pytest.mark.parametrize("document", ["document", "passage"])
def test_eval_scores_queries_against_documents_as_the_export_encodes_them(document):
    save(prompts={"query": "ask: ", document: "tell: "})
    train()
    model = theirs(api.convert("run", "export"))
    assert model.prompts["document"] == model.prompts[document] == "tell: "
    scores = 20 * model.similarity(model.encode_query(FIRST), model.encode_document(SECOND))
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(4)).item()
    reported = json.loads(llmhip("eval", "run", "pair.jsonl", "--json").splitlines()[-1])
    assert reported["loss"] == pytest.approx(expected, rel=1e-4)


def test_settings_come_through_every_run_file_and_export():
    model = save(Normalize(), prompts=PROMPTS, default_prompt_name="topic", similarity_fn_name="dot")
    train("--lora", 2)
    train("--lora", 2, "-x", 3)
    api.convert("run", "file.safetensors")
    for source, export in [
        ("model", "same"),
        ("run", "merged"),
        ("run", "adapter"),
        ("file.safetensors", "back"),
    ]:
        exported = theirs(api.convert(source, export, adapter=export == "adapter"))
        assert settings_of(exported) == settings_of(model)
        assert_close(api.embed(source, FIRST, prompt_name="query"), exported.encode_query(FIRST))

    assert "For its 'query' prompt, start the text with 'ask: '" in llmhip("convert", "run", "model.gguf")
    fields = gguf.GGUFReader("model.gguf").fields
    assert {name: fields[f"sentence_transformers.prompts.{name}"].contents() for name in PROMPTS} == PROMPTS


def test_a_dot_product_is_made_the_cosine_that_was_trained():
    save(similarity_fn_name="dot")
    assert "similarity_fn_name to dot" in llmhip("eval", "model", "pair.jsonl", "--task", "pair", status=1)
    assert "will be normalized" in train()
    model = theirs(api.convert("run", "export"))
    assert model.similarity_fn_name == "dot"
    first, second = (api.embed("run", texts, normalize=True) for texts in (FIRST, SECOND))
    assert_close(first @ second.T, model.similarity(model.encode(FIRST), model.encode(SECOND)).numpy())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"pooling": {"include_prompt": False}, "prompts": PROMPTS}, "include_prompt"),
        ({"similarity_fn_name": "manhattan"}, "similarity_fn_name to manhattan"),
    ],
    ids=["include_prompt", "manhattan"],
)
def test_what_training_cannot_follow_is_refused_and_still_converts(settings, named):
    model = save(**settings)
    assert named in train(status=1)
    assert not Path("run").exists()
    assert_close(api.embed("model", FIRST), model.encode(FIRST))
    assert settings_of(theirs(api.convert("model", "export"))) == settings_of(model)


def test_an_embedder_that_llmhip_cannot_run_converts_whole():
    model = save(Dense(66, 9), pooling={"pooling_mode": "lasttoken"}, prompts=PROMPTS, truncate_dim=5)
    api.convert("model", "file.safetensors")
    exported = theirs(api.convert("file.safetensors", "export"))
    assert_close(exported.encode_query(FIRST), model.encode_query(FIRST))
    assert "the modules Transformer, Pooling, Dense" in train(status=1)
    assert not Path("run").exists()


def test_modules_are_found_by_their_paths():
    save(pooling={"pooling_mode": "max"})
    Path("model/1_Pooling").rename("model/pool")
    assert "lacks 1_Pooling/config.json" in llmhip("embed", "model", "texts.txt", status=1)
    move_module(1, path="pool")
    assert theirs("model")[1].pooling_mode == "max"
    assert "embeds with max pooling" in llmhip("embed", "model", "texts.txt", status=1)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda: shutil.rmtree("model/1_Pooling"), "lacks 1_Pooling/config.json"),
        (lambda: Path("model/modules.json").unlink(), "no modules.json"),
        (lambda: move_module(0, path="0_Transformer"), "has the model in '0_Transformer'"),
        (
            lambda: move_module(0, type="custom_st.Transformer"),
            "'custom_st.Transformer', which is custom code",
        ),
        (lambda: move_module(1, path="../base"), "outside its folder"),
        (lambda: update("model/config.json", is_causal=None), "is_causal"),
        (lambda: update(READING, config_args={"is_causal": False}), "config_args to {'is_causal': False}"),
        (lambda: update(READING, query_length=4), "embeds with query_length"),
        (lambda: update(READING, tokenizer_args={"add_eos_token": True}), "embeds with tokenizer_args"),
        (lambda: update(GENERAL, model_type="SparseEncoder"), "SparseEncoder"),
        (lambda: update(GENERAL, prompts=["ask: "]), "its prompts are not texts"),
        (lambda: update(GENERAL, default_prompt_name="gone"), "default_prompt_name"),
    ],
)
def test_a_folder_that_means_something_else_is_refused_by_name(damage, named):
    save()
    damage()
    assert named in llmhip("embed", "model", "texts.txt", status=1)
