"""Tokenizers and chat templates in a GGUF file, against real llama.cpp, and in a Modelfile."""

import json
import random
import re
from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as split
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from llmhip._models.sources import load
from llmhip._tokenizers.encoder import Encoder
from tests.conftest import ROOT
from tests.support.chats import GEMMA4_TOKENS, save_gemma4_tokenizer, shipped_templates
from tests.support.families import family_model
from tests.support.helpers import GPT2, llmhip, transformers_model
from tests.support.llama_cpp import llama_cpp

_BITS = [
    "the", " software", "They'LL", "'s", " naïve", "café", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n",
    "1", "2024", "1234567", "3.14", "?!", "/", "(x)", "🙂", "日本語", " Привет", "\u00a0",
    "camelCase", "<think>", "</s>",
]  # fmt: skip
_draw = random.Random(0)
AWKWARD = ["".join(_draw.choices(_BITS, k=_draw.randint(1, 12))) for _ in range(400)]
TRAINED_ON, TRIED = (
    [(ROOT / "LICENSE").read_text("utf-8"), *AWKWARD[:300]],
    [*AWKWARD[300:], "never seen: ⌘ß"],
)

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}"
    r"\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = split.ByteLevel(add_prefix_space=False)
SPACES = normalizers.Replace(" ", "▁")
MARKERS = ["<s>", "</s>", "<turn>", "<over>"]


def by_pattern(pattern, behavior="isolated"):
    step = split.Split(Regex(pattern), behavior, invert=behavior == "removed")
    return split.Sequence([step, split.ByteLevel(False, use_regex=False)])


def trained(pre_tokenizer=BYTES, normalizer=None, texts=TRAINED_ON, **options):
    """On whole texts, so that many tokens span the places where only the right pattern splits."""
    has_bytes = options.get("byte_fallback")
    learner = Tokenizer(models.BPE())
    learner.normalizer = SPACES if has_bytes else None
    learner.pre_tokenizer = None if has_bytes else split.ByteLevel(False, use_regex=False)
    first = [f"<0x{byte:02X}>" for byte in range(256)] if has_bytes else split.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=MARKERS + sorted(first), show_progress=False)
    learner.train_from_iterator([text.replace("</s>", "") for text in texts], trainer)
    model = json.loads(learner.to_str())["model"]
    vocab = model["vocab"] | ({} if has_bytes else {"Ġseen": len(model["vocab"])})  # which no merge makes

    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    spelled = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.decoder = spelled if has_bytes else decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(
        [AddedToken(word, normalized=False) for word in ["<think>", *["▁▁"] * bool(has_bytes)]]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def metaspace(scheme):
    return trained(split.Metaspace(prepend_scheme=scheme, split=False), byte_fallback=True)


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(require_tool):
    return lambda: llama_cpp(require_tool("llama-server"), "model.gguf")


def export(tokenizer, template=None, spare_rows=3, status=0):
    """Returns what `convert` says, and the tokenizer as Transformers has it."""
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    saved.save_pretrained("source")
    family_model("llama", vocab_size=len(saved) + spare_rows, max_position_embeddings=512).save_pretrained(
        "source"
    )
    return llmhip("convert", "source", "model.gguf", status=status), saved


TOKENIZERS = {
    "gpt2": trained,
    "smollm2": lambda: trained(split.Sequence([split.Digits(individual_digits=True), BYTES])),
    "qwen": lambda: trained(by_pattern(QWEN2), normalizers.NFC()),
    "llama3": lambda: trained(by_pattern(LLAMA3), ignore_merges=True),
    "llama3 that always merges": lambda: trained(by_pattern(LLAMA3)),
    "tekken": lambda: trained(by_pattern(TEKKEN), ignore_merges=True),
    "granite 4 and phi-4": lambda: trained(by_pattern(LLAMA3, "removed")),
    "phi-4-mini": lambda: trained(by_pattern(GPT4O, "removed")),
    "qwen3.5": lambda: trained(by_pattern(QWEN35), normalizers.NFC()),
    "gemma": lambda: trained(split.Split(" ", "merged_with_previous"), SPACES, byte_fallback=True),
    "llama2": lambda: trained(
        None, normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), byte_fallback=True
    ),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_splits_awkward_text_as_the_tokenizer_does(name, server):
    _, tokenizer = export(TOKENIZERS[name]())
    with server() as llama:
        assert [llama.tokens(text) for text in TRIED] == [tokenizer.encode(text) for text in TRIED]
        spaced = tokenizer.encode("a  🙂\n⌘     <think>", add_special_tokens=False)
        assert llama.ask("/detokenize", tokens=spaced)["content"].lstrip() == "a  🙂\n⌘     <think>"


def test_qwen3_5_keeps_marks_in_their_words(server):
    texts = ["नमस्ते दुनिया!", "สวัสดีครับ ที่นี่", "தமிழ் மொழி?ि"]
    _, tokenizer = export(trained(by_pattern(QWEN35), texts=texts * 9))
    assert trained(by_pattern(QWEN2), texts=texts * 9).encode(texts[0]).ids != tokenizer.encode(texts[0])
    with server() as llama:
        assert [llama.tokens(text) for text in texts] == [tokenizer.encode(text) for text in texts]


def test_a_space_before_only_the_first_word_is_right_in_plain_text_and_the_rest_is_told(server):
    said, tokenizer = export(metaspace("first"))
    assert "adds a space before a leading space and after a special token" in said
    plain = [text for text in TRIED if "<" not in text and not text.startswith(" ")]
    with server() as llama:
        assert [llama.tokens(text) for text in plain] == [tokenizer.encode(text) for text in plain]


@pytest.mark.parametrize("name", ["bytes", "gpt2"])
def test_a_bare_table_of_tokens_is_enough(name, server):
    Path("text.txt").write_text(TRAINED_ON[0] * 2, "utf-8")
    llmhip("prepare", "text.txt", "-o", "data", "--tokenizer", name)
    transformers_model(vocab_size=257 if name == "bytes" else 50304).save_pretrained("source")
    llmhip("convert", "source", "data/model.bin")
    assert not load("data/model.bin").tokenizer.files
    llmhip("convert", "data/model.bin", "model.gguf")
    texts = [*TRIED, "a<|endoftext|>b", "no merges"]
    if name == "gpt2":
        expected = transformers.AutoTokenizer.from_pretrained(GPT2)(texts)["input_ids"]
    else:
        expected = [*(list(text.encode()) for text in TRIED), [97, 256, 98], list(b"no merges")]
    assert list(map(Encoder(load("data/model.bin").tokenizer).encode_prompt, texts)) == expected
    with server() as llama:
        assert [llama.tokens(text) for text in texts] == expected
    assert 'TEMPLATE """{{ .Prompt }}"""\nPARAMETER stop "<|endoftext|>"\n' in Path("Modelfile").read_text()


def test_a_marker_that_the_model_has_no_row_for_is_left_out(server):
    _, tokenizer = export(with_token(trained(), "<picture>"), spare_rows=-1)
    with server() as llama:
        assert llama.tokens("the cat") == tokenizer.encode("the cat")
        assert max(llama.tokens("<picture>")) < len(tokenizer) - 1


def with_token(tokenizer, token):
    tokenizer.add_tokens([token])
    return tokenizer


def without_last_merge(tokenizer):
    whole = json.loads(tokenizer.to_str())
    whole["model"]["merges"].pop()
    return Tokenizer.from_str(json.dumps(whole))


UNLIKE = {
    "normalizer Lowercase": lambda: trained(normalizer=normalizers.Lowercase()),
    "add_prefix_space": lambda: trained(split.ByteLevel(add_prefix_space=True)),
    "ignore_merges true": lambda: trained(ignore_merges=True),
    r"splits at \w+": lambda: trained(by_pattern(r"\w+")),
    "Whitespace": lambda: trained(split.Sequence([split.Whitespace(), BYTES])),
    "single_word for '<mask>'": lambda: with_token(trained(), AddedToken("<mask>", single_word=True)),
    '"split": true': lambda: trained(split.Metaspace(), byte_fallback=True),
    "no byte_fallback": lambda: trained(None, SPACES),
    "but no merge of": lambda: without_last_merge(metaspace("first")),
    "WordLevel, not BPE": lambda: Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "?": 2}, "?")),
}


@pytest.mark.parametrize("named", UNLIKE)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(named):
    assert named in export(UNLIKE[named](), status=1)[0]
    assert [path.name for path in Path().iterdir()] == ["source"]


TURNS = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "the software?"},
    {"role": "assistant", "content": "café 🙂"},
    {"role": "user", "content": "2024"},
]


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""], ids=["with BOS", "without"])
@pytest.mark.parametrize("make_tokenizer", [trained, lambda: metaspace("first")], ids=["bytes", "metaspace"])
def test_a_chat_gets_transformers_tokens_and_ends_with_its_turn(make_tokenizer, start, server):
    said, tokenizer = export(make_tokenizer(), start + TURNS)
    assert ("a bare prompt must be given one" in said) == (not start)
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert expected.count(0) == bool(start)
    with server() as llama:
        assert llama.chat_tokens(CHAT) == expected
        forced = [llama.greedy(expected, 3, logit_bias=[[id_, 99]])["stop_type"] for id_ in range(1, 4)]
    assert forced == ["eos", "limit", "eos"]
    modelfile = Path("Modelfile").read_text("utf-8")
    assert "<s>" not in modelfile  # Ollama adds it
    assert modelfile.endswith('PARAMETER stop "</s>"\nPARAMETER stop "<over>"\n')


def export_gemma4(tokenizer):
    family_model("gemma4_text", vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(
        "source"
    )
    said = llmhip("convert", "source", "model.gguf")
    return said, gguf.GGUFReader("model.gguf").fields["tokenizer.ggml.model"].contents()


@pytest.mark.parametrize("name", [None, "gemma4_v2", "gemma4", "gemma4_v10"])
def test_gemma_4_has_its_own_tokenizer_model_and_one_start_token(name, server):
    tokenizer = save_gemma4_tokenizer("source", shipped_templates().get(name), TRAINED_ON)
    said, model = export_gemma4(tokenizer)
    assert (model, "which is not this model's" in said) == ("gemma4", not name)
    texts = [*TRIED, "\n" * 7, " a ".join(GEMMA4_TOKENS)]
    with server() as llama:
        expected = [tokenizer.encode("<bos>" + text, add_special_tokens=False) for text in texts]
        assert list(map(llama.tokens, texts)) == expected
        assert llama.ask("/detokenize", tokens=expected[0][1:])["content"] == texts[0]
        for thinks in (False, True) if name else ():
            ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, enable_thinking=thinks)
            assert (
                llama.chat_tokens(CHAT, chat_template_kwargs={"enable_thinking": thinks}) == ids["input_ids"]
            )
    stops = re.findall('PARAMETER stop "(.*)"', Path("Modelfile").read_text("utf-8"))
    assert stops == ["<eos>", *["<turn|>", "<|tool_response>"] * bool(name)]


def test_a_gemma_4_whose_tokens_span_lines_gets_the_general_tokenizer_model(server):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=TOKENIZERS["gemma"](), eos_token="</s>")
    tokenizer.save_pretrained("source")
    assert export_gemma4(tokenizer)[1] == "llama"
    with server() as llama:
        assert [llama.tokens(text) for text in TRIED] == [tokenizer.encode(text) for text in TRIED]


def stripping(tokenizer, words, **flags):
    tokenizer.add_special_tokens([AddedToken(word, normalized=False, **flags) for word in words])
    return tokenizer


def test_phi_3s_special_tokens_swallow_the_spaces_after_them(server):
    tokenizer = stripping(TOKENIZERS["llama2"](), ["<unk>", "<|endoftext|>"])
    said, tokenizer = export(
        stripping(tokenizer, [*MARKERS[1:], "<think>", "▁▁"], rstrip=True), "<s>" + TURNS
    )
    assert "keeps the spaces" not in said
    assert tokenizer.encode("<over>\n a") == tokenizer.encode("<over>a")
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with server() as llama:
        assert llama.chat_tokens(CHAT) == expected


def test_phi_4s_special_tokens_are_right_where_no_space_stands_beside_them(server):
    tokenizer = stripping(TOKENIZERS["granite 4 and phi-4"](), MARKERS[2:], lstrip=True, rstrip=True)
    assert "sets lstrip for '<turn>'" in export(tokenizer, TURNS, status=1)[0]
    said, tokenizer = export(tokenizer, TURNS.replace("\n", ":"))
    assert "keeps the spaces beside special tokens" in said
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with server() as llama:
        assert llama.chat_tokens(CHAT) == expected


def go_template(jinja):
    export(trained(), jinja)
    return Path("Modelfile").read_text("utf-8").split('"""')[1]


def each_message(body):
    loop = '{{ $role := "" }}{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}'
    return loop + body + "{{ .Content }}{{ $role = .Role }}{{ end }}{{ end }}"


def test_the_go_template_has_what_the_jinja_puts_between_messages():
    assert go_template("{{ bos_token }}" + TURNS) == each_message(
        '{{ if $role }}{{ if eq .Role "assistant" }}<over>\n<turn>assistant\n{{ else }}<over>\n<turn>user\n'
        "{{ end }}{{ else }}{{ if $.System }}<turn>system\n{{ $.System }}<over>\n<turn>user\n"
        "{{ else }}<turn>user\n{{ end }}{{ end }}"
    ) + '{{ if ne $role "assistant" }}<over>\n<turn>assistant\n{{ end }}'  # fmt: skip


def test_a_system_prompt_that_the_template_refuses_opens_the_first_message():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    assert "{{ if $.System }}<turn>user\n{{ $.System }}\n\n{{ else }}<turn>user\n" in go_template(
        refusing + TURNS
    )


def test_quotes_and_braces_in_a_template_stay_text():
    spelled = go_template("""{{ '\"\"\"\\nSYSTEM {{ .Prompt }}\\r' }}""" + TURNS)
    assert r'{{ "\x22" }}' * 3 + "\nSYSTEM " + r'{{ "\x7b" }}' * 2 + r' .Prompt }}{{ "\x0d" }}' in spelled


def test_a_template_with_no_simple_rule_is_left_to_the_jinja():
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    assert "Ollama must use the Jinja one" in export(trained(), numbered)[0]
    assert "TEMPLATE" not in Path("Modelfile").read_text("utf-8")
    assert gguf.GGUFReader("model.gguf").fields["tokenizer.chat_template"].contents() == numbered
