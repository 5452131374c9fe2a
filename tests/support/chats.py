"""Small tokenizers with templates that behave as those of real models do, and a reader of record shards."""

import json
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from tests.support.families import family_model
from tests.support.small_model import TEXT

_CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "</tool_call>{% endfor %}"
)
_OPENS_CHATML = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_ALTERNATES = (
    "{% if (m.role == 'user') == loop.index is even %}{{ raise_exception('Take turns') }}{% endif %}"
)
_GEMMAS_TURN = "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}"
_OPENS_GEMMAS = "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
TEMPLATES = {
    # Adds a system message, and knows no tools.
    "smollm2": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe small.<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}<|im_end|>\n{% endfor %}"
    + _OPENS_CHATML,
    # Writes the date, trims, and has a call in place of the content.
    "llama3": "{{ bos_token }}<|head|>system<|/head|>\n\nIt is {{ strftime_now('%d %b %Y') }}."
    "{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}<|eot_id|>"
    "{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n"
    "{{ m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
    # A tool's result is a turn of the user's.
    "qwen2.5": "{% if tools %}<|im_start|>system\n{{ tools | tojson }} in <tool_call><|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>{% else %}"
    "<|im_start|>{{ m.role }}{{ m.name }}\n{% generation %}{{ m.content }}{% endgeneration %}"
    + _CALLS + "{% endif %}<|im_end|>\n{% endfor %}" + _OPENS_CHATML,
    # Only the last reply keeps its thoughts, and it gets empty ones if it has none.
    "qwen3": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set said = m.content or '' %}"
    "{% if m.role == 'assistant' %}{% set thought, _, said = said.rpartition('</think>') %}{% if loop.last %}"
    "<think>{{ m.reasoning_content or thought.replace('<think>', '') }}</think>{% endif %}{{ said }}"
    + _CALLS + "{% else %}{{ said }}{% endif %}<|im_end|>\n{% endfor %}" + _OPENS_CHATML,
    "gemma2": "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system here') }}{% endif %}"
    + _ALTERNATES + _GEMMAS_TURN + "{{ m.content | trim }}<end_of_turn>\n{% endfor %}" + _OPENS_GEMMAS,
    "gemma3": "{{ bos_token }}{% set rule = messages[0].content + '\\n\\n' if messages[0].role == 'system' %}"
    "{% for m in messages if m.role != 'system' %}" + _ALTERNATES + _GEMMAS_TURN
    + "{{ rule if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}" + _OPENS_GEMMAS,
    # Nothing opens a reply, and the system message and the tools move to the last question.
    "mistral": "{{ bos_token }}{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if m is sameas last %}"
    "{{ tools | tojson if tools }}{{ messages[0].content + '\\n\\n' if messages[0].role == 'system' }}"
    "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'tool' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}"
    + _CALLS + "{{ eos_token }}{% endif %}{% endfor %}",
}  # fmt: skip
SPECIAL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|head|>",
    "<|/head|>",
    "<|eot_id|>",
    "[INST]",
    "[/INST]",
]
UNFLAGGED = ["<start_of_turn>", "<end_of_turn>", "<tool_call>", "</tool_call>", "<tool_response>"]
UNFLAGGED += ["</tool_response>", "<think>", "</think>", "<b>"]


@cache
def _backend(is_byte_level):
    text = [TEXT * 2, "\n\n" * 50, " \n\n", "user assistant system model " * 20]
    if is_byte_level:
        backend = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
        backend.train_from_iterator(text, 320, show_progress=False)
    else:  # as SentencePiece
        backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        spelled = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=spelled, show_progress=False)
        backend.train_from_iterator([word for part in text for word in part.split("\n")], trainer)
        backend = tokenizers.Tokenizer.from_str(
            json.dumps(json.loads(backend.to_str()) | {"added_tokens": []})
        )
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(text, normalized=False) for text in UNFLAGGED])
    return backend.to_str()


def save_tokenizer(folder, template):
    """`template` is one of TEMPLATES, or its own source, or None. Returns it as Transformers has it."""
    backend = tokenizers.Tokenizer.from_str(_backend(template not in ("gemma2", "gemma3", "mistral")))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def shipped_templates(suffix=""):
    """Those of real models, by name, from TRL. It is not imported, which takes seconds.

    With the suffix "_training", TRL's copies of them, which mark what it scores.
    """
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    paths = (
        path for path in sorted(folder.glob("*.jinja")) if path.stem.endswith("_training") == bool(suffix)
    )
    return {path.stem.removesuffix(suffix): path.read_text() for path in paths}


_GEMMA4_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response", "image", "audio")
GEMMA4_TOKENS = [*(x for name in _GEMMA4_PAIRS for x in (f"<|{name}>", f"<{name}|>")), "<|think|>", '<|"|>']


def save_gemma4_tokenizer(folder, source, texts=(TEXT,)):
    """Built as Transformers' conversion script builds it: with a template, it adds no <bos> to a text."""
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    learner.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    learner.train_from_iterator([*texts, "user model thought\n\n\n" * 20], trainer)
    bpe = json.loads(learner.to_str())["model"]
    tokenizer = transformers.GemmaTokenizer(
        vocab=bpe["vocab"] | {text: len(bpe["vocab"]) + i for i, text in enumerate(GEMMA4_TOKENS)},
        merges=list(map(tuple, bpe["merges"])),
        add_bos_token=not source,
        extra_special_tokens={f"own{i}_token": text for i, text in enumerate(GEMMA4_TOKENS)},
        chat_template=source,
    )
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_tokenizer_for(folder, source):
    """With a special token for each that a real template seems to write."""
    tokenizer = save_tokenizer(folder, source)
    pattern = r"<[|｜][^<>\s'\"]+>|<\w+\|>|\[/?[A-Z_]+\]"  # noqa: RUF001
    tokenizer.add_tokens(sorted(set(re.findall(pattern, source))), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chat_model(folder, template, context=256):
    tokenizer = save_tokenizer(folder, template)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": context, "hidden_size": 32}
    model = family_model("qwen3", **sizes, pad_token_id=None)
    model.save_pretrained(folder)
    return model, tokenizer


def turns(*texts, system=None):
    """The user and the assistant, in turn."""
    said = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + said


def write_lines(path, records):
    """A list is a record's messages."""
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def records_in(folder, split="train"):
    """Each as its ids, and whether each is scored."""
    records = []
    for path in sorted(Path(folder).glob(f"{split}_*.bin")):
        words = np.fromfile(path, "<u4")
        magic, version, tokens, count, sides, *rest = words[:256].tolist()
        count *= {0: 1, 2: 2}[sides]  # a preference is two chats
        assert (magic, version, any(rest), len(words)) == (20261230, 1, False, 256 + tokens + count)
        for record in np.split(words[256 : 256 + tokens], np.cumsum(words[256 + tokens :])[:-1]):
            records.append(((record % 2**31).tolist(), (record >= 2**31).tolist()))
            assert not records[-1][1][0]
            assert any(records[-1][1])
    return records


def scored_texts(record, tokenizer):
    runs = groupby(zip(*record, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([id_ for id_, _ in run]) for is_scored, run in runs if is_scored]


def reply_loss(model, tokenizer, chats):
    """For ChatML, in which each reply is what a prefix gains but for its last line end."""
    losses = []
    for chat in chats:
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False))
        with torch.no_grad():
            each = torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
        for index in (index for index, message in enumerate(chat) if message["role"] == "assistant"):
            start = tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True, return_dict=False)
            end = tokenizer.apply_chat_template(chat[: index + 1], return_dict=False)
            losses += each[len(start) - 1 : len(end) - 2].tolist()
    return sum(losses) / len(losses)
