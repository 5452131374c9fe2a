"""A model's own tokenizer gives Transformers' ids, and comes through runs and exports whole."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import llmhip as api
from llmhip._base import decoding
from llmhip._formats.model import Config
from llmhip._formats.model_file import write_model
from llmhip._formats.tokenizer import read_tokenizer
from llmhip._parity.synthetic import random_model
from llmhip._tokenizers.encoder import Encoder
from llmhip._tokenizers.hf_tokenizer import named_tokenizer
from llmhip._tokenizers.tokenizer_files import TokenizerFiles
from tests.conftest import ROOT
from tests.support.helpers import GPT2, llmhip, load_export, train, transformers_model
from tests.support.preparing import prepare, split, write

CORPUS = (ROOT / "LICENSE").read_text()
TEXT = (
    "<ask>Tea?<say>Yes. The  Software's naïve 🙂\n\n New York, 12345 teapots<pad></s> <mask> <|endoftext|>.\n"
)
TEMPLATE = "{% for m in messages %}<ask>{{ m.content }}<say>{% endfor %}"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


def small_bpe(end="<|endoftext|>", **options):
    trained = tokenizers.ByteLevelBPETokenizer(**options)
    trained.train_from_iterator([CORPUS], 400, show_progress=False, special_tokens=[end])
    return trained


def wrapped(trained, **named):
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def with_special_tokens(tokenizer):
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "extra_special_tokens": ["<ask>", "<say>"]}
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_gpt2_with_special_tokens(folder):
    with_special_tokens(transformers.AutoTokenizer.from_pretrained(GPT2)).save_pretrained(folder)


def save_added_words(folder):
    tokenizer = with_special_tokens(wrapped(small_bpe(), eos_token="<|endoftext|>"))
    tokenizer.add_tokens(
        ["teapots", "The", "New York", tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)]
    )
    tokenizer.save_pretrained(folder)


def save_older_files(folder):
    small_bpe("</s>").save_model(folder)
    special = {"eos_token": "</s>", "bos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    write(
        {
            f"{folder}/added_tokens.json": json.dumps({"<pad>": 400, "<ask>": 401, "teapots": 402}),
            f"{folder}/special_tokens_map.json": json.dumps(special),
        }
    )


def save_prefix_space(folder):
    trained = small_bpe("</s>", add_prefix_space=True, lowercase=True)
    trained.enable_truncation(5)
    wrapped(trained, eos_token="</s>", add_prefix_space=True).save_pretrained(folder)


def save_sentencepiece(folder):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(
        [CORPUS, TEXT], 300, show_progress=False, special_tokens=["<unk>", "<s>", "</s>"]
    )
    trained.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped(trained, eos_token="</s>", bos_token="<s>").save_pretrained(folder)


KINDS = [
    save_gpt2_with_special_tokens,
    save_added_words,
    save_older_files,
    save_prefix_space,
    save_sentencepiece,
]


def save_source(save, spare_ids=0):
    """Returns the model and its tokenizer, as Transformers loads them."""
    Path("source").mkdir()
    save("source")
    transformers.GPT2Config().save_pretrained("source")
    tokenizer = transformers.AutoTokenizer.from_pretrained("source")
    model = transformers_model(vocab_size=len(tokenizer) + spare_ids, n_positions=128, n_embd=48)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()  # with random ones, one token is the likeliest after every text
    model.save_pretrained("source")
    return model, tokenizer


def test_added_special_tokens_have_their_ids():
    save_gpt2_with_special_tokens("source")
    write({"a.txt": "<ask>Tea?<say>Yes."})
    prepare("a.txt", tokenizer="source")
    assert split("train") == [50256, 50259, 49770, 30, 50260, 5297, 13]


@pytest.mark.parametrize("save", KINDS)
@pytest.mark.parametrize("markers", ["token", "text"])
def test_ids_are_those_of_transformers_wherever_the_blocks_end(save, markers, monkeypatch):
    _, reference = save_source(save)
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 61)
    texts = [TEXT * 40, TEXT, "short", " x"]
    write({"a.txt": texts[0], "b.json": json.dumps(texts[1:])})
    prepare("a.txt", "b.json", "--markers", markers, tokenizer="source")
    ids = reference(texts, split_special_tokens=markers == "text").input_ids
    assert split("train") == [id_ for each in ids for id_ in (reference.eos_token_id, *each)]


def assert_prepares_as_transformers(texts):
    write({"a.json": json.dumps(texts)})
    prepare("a.json", tokenizer="source")
    reference = transformers.AutoTokenizer.from_pretrained("source")
    expected = [id_ for each in reference(texts).input_ids for id_ in (reference.eos_token_id, *each)]
    assert split("train") == expected
    return reference


@pytest.mark.parametrize("save", KINDS)
def test_ids_are_those_of_transformers_where_a_block_is_cut_into_short_parts(save, monkeypatch):
    save_source(save)
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 3000)
    monkeypatch.setattr("llmhip._tokenizers.encoder._SHORT", 5)
    assert_prepares_as_transformers([TEXT * 80, TEXT * 20])


def change_settings(**settings):
    path = Path("source/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("setting", ["split_special_tokens", "add_prefix_space"])
@pytest.mark.parametrize("is_gpt2s", [True, False])
def test_settings_count_where_they_do_in_transformers(setting, is_gpt2s):
    small = wrapped(small_bpe(), eos_token="<|endoftext|>")
    (transformers.AutoTokenizer.from_pretrained(GPT2) if is_gpt2s else small).save_pretrained("source")
    change_settings(**{setting: True})
    assert_prepares_as_transformers([TEXT, "a<|endoftext|>b"])


def test_a_closing_token_stands_once_between_documents_and_not_after_a_prompt():
    trained = small_bpe("</s>")
    trained.add_special_tokens(["<s>"])
    ends = [(name, trained.token_to_id(name)) for name in ("<s>", "</s>")]
    trained.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    reference = wrapped(trained, eos_token="</s>", bos_token="<s>")
    reference.save_pretrained("source")
    write({"a.json": '["one", "two"]'})
    prepare("a.json", tokenizer="source")
    assert split("train") == [reference.eos_token_id, *reference.encode("one"), *reference.encode("two")[:-1]]
    assert Encoder(named_tokenizer("source")).encode_prompt("one") == reference.encode("one")[:-1]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("mistral", {}),
        ("phi3", {}),
        ("ministral3", {}),
        ("mistral3", {}),
        ("mamba2", {"legacy": True}),
        ("gemma2", {"tokenizer_class": "GemmaTokenizer"}),
    ],
    ids=str,
)
def test_a_sentencepiece_tokenizer_with_byte_fallback(model_type, settings, monkeypatch):
    """Laid out as the files of Llama 2 and Gemma are on the hub."""
    special = ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]
    trained = tokenizers.SentencePieceBPETokenizer()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trained.train_from_iterator([CORPUS], 500, show_progress=False, special_tokens=special + fallback)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.add_special_tokens(special)
    normalizers, decoders, prefix = tokenizers.normalizers, tokenizers.decoders, model_type != "gemma2"
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * prefix)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped(backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>").save_pretrained("source")
    change_settings(**{"tokenizer_class": "LlamaTokenizer"} | settings)
    transformers.AutoConfig.for_model(model_type).save_pretrained("source")
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 61)
    reference = assert_prepares_as_transformers([TEXT * 30, " x", "a</s>b"])

    text, pieces = " naïve 日本 🙂\n\tThe  Software", read_tokenizer(Path("out/tokenizer.bin")).pieces
    ids = reference.encode("The" + text)[len(reference.encode("The")) :]
    assert b"".join(pieces[id_] for id_ in ids).decode() == text


@pytest.mark.parametrize("model_type", ["llama", "phi3", "granite", "granitemoehybrid"])
def test_only_some_families_let_gpt2s_class_replace_their_way_of_splitting(model_type):
    """Granite's and Phi-4's files name that class."""
    trained, split = tokenizers.ByteLevelBPETokenizer(), tokenizers.pre_tokenizers
    trained.train_from_iterator(["in 2024 " * 9], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.pre_tokenizer = split.Sequence([split.Digits(True), split.ByteLevel(add_prefix_space=False)])
    wrapped(trained, eos_token="<|endoftext|>").save_pretrained("source")
    change_settings(tokenizer_class="GPT2Tokenizer")
    transformers.AutoConfig.for_model(model_type).save_pretrained("source")
    reference = assert_prepares_as_transformers(["in 2024"])
    assert (len(reference.tokenize("2024")) == 4) == (model_type != "llama")


def test_a_multimodal_model_stops_at_its_text_models_token():
    wrapped(small_bpe(), eos_token="<|endoftext|>").save_pretrained("source")
    config = transformers.AutoConfig.for_model("qwen3_5", text_config={"eos_token_id": 7})
    config.save_pretrained("source")
    assert transformers.GenerationConfig.from_model_config(config).eos_token_id == 7
    assert 7 in TokenizerFiles(named_tokenizer("source").files).stop_ids


def test_a_large_vocabulary_gets_llmcs_32_bit_shards():
    words = [f"w{number}" for number in range(70_000)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    reference = wrapped(backend, eos_token="</s>")
    reference.save_pretrained("source")
    texts = [" ".join(words[start::700]) for start in range(50)]
    write({"a.json": json.dumps(texts)})
    prepare("a.json", "--val-fraction", 0.1, tokenizer="source")
    stored = []
    for name in ("train", "val"):
        header, ids = np.split(np.fromfile(f"out/{name}_000000.bin", "<u4"), [256])
        assert header[:3].tolist() == [20240801, 7, len(ids)]
        stored += ids.reshape(-1, 101).tolist()
    assert sorted(stored) == [[70_000, *ids] for ids in reference(texts).input_ids]


@pytest.mark.parametrize("save", KINDS[1:])
def test_greedy_text_and_perplexity_are_those_of_transformers(save):
    model, reference = save_source(save)
    prompt = reference(TEXT, return_tensors="pt").input_ids
    drawn = model.generate(prompt, max_new_tokens=20, do_sample=False, eos_token_id=reference.eos_token_id)
    ours = "".join(api.sample("source", TEXT, tokens=20, temperature=0))
    theirs = reference.decode(drawn[0])[len(reference.decode(prompt[0])) :].removesuffix(reference.eos_token)
    assert ours == "".join(c for c in theirs if (c.isprintable() or c in "\n\t") and c != "\ufffd") != ""

    write({"a.txt": TEXT})
    ids = prompt if reference("").input_ids else torch.tensor([[reference.eos_token_id, *prompt[0]]])
    loss = json.loads(llmhip("eval", "source", "a.txt", "--json"))["loss"]
    assert loss == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def export_by(way, trainer):
    write({"a.txt": CORPUS})
    if way == "llmhip train":
        llmhip("train", "a.txt", "--init", "source", "-x", 1, "-o", "run")
    if way in (".bin", "the trainer"):
        llmhip("convert", "source", "bin/model.bin")
    if way == "the trainer":
        llmhip("prepare", "a.txt", "--tokenizer", "source", "-o", "data")
        train(
            trainer, "-e", "bin/model.bin", "-i", "data/train_*.bin", "-x", 1, "-s", 0, "-o", "run", cwd="."
        )
    Path("source").rename("original")
    llmhip("convert", {"directly": "original", ".bin": "bin/model.bin"}.get(way, "run"), "export")


@pytest.mark.parametrize(
    ("save", "way"),
    [
        *((save, "llmhip train") for save in KINDS),
        *((save_added_words, way) for way in ("directly", ".bin", "the trainer")),
    ],
)
def test_an_export_has_the_original_tokenizer_and_stop_ids(make, save, way):
    model, original = save_source(save, spare_ids=700)
    stops = [original.eos_token_id, 7]
    model.config.update({"eos_token_id": stops[0], "pad_token_id": 3, "bos_token_id": 5})
    model.generation_config.update(eos_token_id=stops)
    model.save_pretrained("source")
    export_by(way, make("build/train_gpt2"))

    for path in Path("original").iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert Path("export", path.name).read_bytes() == path.read_bytes()
    exported, tokenizer = load_export("export"), transformers.AutoTokenizer.from_pretrained("export")
    assert exported.generation_config.eos_token_id == stops
    assert [getattr(exported.config, f"{name}_token_id") for name in ("eos", "pad", "bos")] == [
        stops[0],
        3,
        5,
    ]
    for facet in ("special_tokens_map", "all_special_ids", "chat_template", "added_tokens_decoder"):
        assert getattr(tokenizer, facet) == getattr(original, facet)
    assert tokenizer.encode(TEXT) == original.encode(TEXT)


@pytest.mark.parametrize("setting", [{"pad_token": "<|endoftext|>"}, {"chat_template": TEMPLATE}], ids=list)
def test_gpt2s_own_tokens_keep_their_settings_too(setting):
    transformers.AutoTokenizer.from_pretrained(GPT2, **setting).save_pretrained("source")
    transformers_model(vocab_size=50257).save_pretrained("source")
    export_by(".bin", None)
    exported = transformers.AutoTokenizer.from_pretrained("export")
    assert {name: getattr(exported, name) for name in setting} == setting


def test_an_export_stops_where_it_was_taught_to():
    _, original = save_source(save_older_files)
    transformers.GenerationConfig(eos_token_id=50256).save_pretrained(
        "source"
    )  # left from GPT2Config's default
    export_by("directly", None)
    assert load_export("export").generation_config.eos_token_id == [original.eos_token_id]


def test_sampling_ends_at_any_stop_id():
    model, reference = save_source(save_added_words)
    drawn = model.generate(torch.tensor([reference.encode("The")]), max_new_tokens=9, do_sample=False)[
        0, 1:
    ].tolist()
    stop = next(id_ for id_ in drawn if id_ != drawn[0])
    transformers.GenerationConfig(eos_token_id=[reference.eos_token_id, stop]).save_pretrained("source")
    expected = reference.decode(drawn[: drawn.index(stop)]).replace("\ufffd", "")
    assert "".join(api.sample("source", "The", temperature=0)) == expected


@pytest.mark.parametrize("vocab", [50257, 51200])
def test_a_model_with_far_more_ids_keeps_the_tokenizer_beside_it(vocab):
    _, original = save_source(save_added_words)
    transformers_model(vocab_size=vocab).save_pretrained("source")
    export_by(".bin", None)
    assert transformers.AutoTokenizer.from_pretrained("export").encode(TEXT) == original.encode(TEXT)

    write_model(Path("bin/other.bin"), random_model(Config(1, 8, 1, 9000, 8)), "fp32")
    assert "No tokenizer" in llmhip("convert", "bin/other.bin", "other")


@pytest.mark.parametrize("markers", ["token", "text"])
def test_prompts_of_the_trainer_and_of_train_have_the_same_ids(make, markers):
    tokenizer = with_special_tokens(transformers.AutoTokenizer.from_pretrained(GPT2))
    tokenizer.add_tokens(["teapots", "New York"])
    _, reference = save_source(tokenizer.save_pretrained)
    ids = ",".join(map(str, reference.encode(TEXT, split_special_tokens=markers == "text")))
    write({"a.txt": CORPUS})
    events, settings = (
        [],
        {"steps": 0, "sample_every": 1, "seq_len": 128, "sample_length": 8, "markers": markers},
    )
    api.train(
        "a.txt", init="source", out="run", prompt=TEXT, precision="fp32", on_event=events.append, **settings
    )
    for prompt in (["--prompt", TEXT, "--markers", markers], ["--prompt-tokens", ids]):
        flags = ["-e", "run/model_00000000.bin", "-x", 0, "-g", 8, *prompt]
        events += train(make("build/train_gpt2"), *flags, cwd=".")
    first, *others = (event["tokens"] for event in events if event["event"] == "sample")
    assert others == [first, first]


def test_the_trainer_refuses_a_prompt_that_it_would_split_otherwise(make):
    save_source(save_sentencepiece)
    llmhip("convert", "source", "model.bin")
    command = [make("build/train_gpt2"), "-e", "model.bin", "-x", "0", "--prompt", "The"]
    assert "Use llmhip sample" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("place", [-3000, -1])
def test_damage_to_the_carried_files_is_named(place):
    save_source(save_added_words)
    llmhip("convert", "source", "model.bin")
    stored = Path("gpt2_tokenizer.bin").read_bytes()
    Path("gpt2_tokenizer.bin").write_bytes(stored[:place] + (b"?" + stored[place + 1 :]) * (place != -1))
    assert "gpt2_tokenizer.bin: is cut short or damaged" in llmhip("convert", "model.bin", "export", status=1)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_broken_tokenizer_file_gets_a_message(name):
    save_source(save_added_words)
    write({f"source/{name}": "[1"})
    assert "source: its tokenizer cannot be used" in llmhip("convert", "source", "export", status=1)
