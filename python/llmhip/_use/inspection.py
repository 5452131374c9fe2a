"""`llmhip inspect`: describes one of the project's files or folders."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmhip._base.errors import UserError
from llmhip._base.hub import HubName, fetch_folder, pinned
from llmhip._base.tasks import MEASURES
from llmhip._base.terminal import printable
from llmhip._formats.adapters import Adapters, base_beside, holds_adapters, read_adapters
from llmhip._formats.eval_file import read_eval_file
from llmhip._formats.header import Format, format_of, read_header
from llmhip._formats.model_file import (
    SUFFIXES,
    is_safetensors,
    read_best_score,
    read_described,
    read_model,
    require_undamaged,
)
from llmhip._formats.pair_shards import read_pair_shard
from llmhip._formats.record_shards import read_record_shard
from llmhip._formats.run_log import EVENTS_NAME, LOG_NAME, read_log
from llmhip._formats.shards import read_shard
from llmhip._formats.tokenizer import DATA_TOKENIZER, Tokenizer, read_tokenizer
from llmhip._models.runs import checkpoint_steps, choose_model, model_named, numbered_models, step_of
from llmhip._models.sources import GGUF, is_gguf, recorded_name
from llmhip._prepare.chats import first_record
from llmhip._prepare.pairs import first_pair
from llmhip._tokenizers.embedder_folder import MODULES
from llmhip._tokenizers.embedders import Embedder, embedder_of
from llmhip._tokenizers.hf_tokenizer import read_hf_tokenizer
from llmhip._weights.hf_model import read_hf_config
from llmhip._weights.lora_targets import Targets
from llmhip._weights.names import Names
from llmhip._weights.peft_folder import CONFIG as PEFT_CONFIG
from llmhip._weights.peft_folder import describe_peft_folder

Facts = dict[str, Any]

_PREVIEW_TOKENS = 16
_SHARDS = (Format.TOKEN_SHARD, Format.WIDE_TOKEN_SHARD, Format.RECORD_SHARD, Format.PAIR_SHARD)


def describe(path: Path) -> Facts:
    """Has `path` and `kind`, then the facts of that kind. A number that is not finite becomes None."""
    if path.is_dir():
        return {"path": str(path), **_folder(path)}
    if not os.path.lexists(path) and path.suffix.lower() not in (*SUFFIXES, GGUF, ".log"):
        name = pinned(str(path))
        return {"path": str(path), **_hugging_face(name), "commit": HubName.parse(name).commit}
    if is_gguf(path):
        return {"path": str(path), "kind": "GGUF file", "bytes": path.stat().st_size, **_gguf(path)}
    if kind := Format.MODEL_FILE if is_safetensors(path) else format_of(path):
        return {"path": str(path), "kind": kind.label, "bytes": path.stat().st_size, **_READERS[kind](path)}
    if path.name == EVENTS_NAME:
        kinds = re.findall(r'^\{"event": "(\w+)"', path.read_text("utf-8", "replace"), re.MULTILINE)
        return {"path": str(path), "kind": "event log", "events": dict(Counter(kinds))}
    if path.suffix.lower() == ".log":
        return {"path": str(path), "kind": "log", **_log(path)}
    known = ", ".join(kind.label for kind in Format if kind != Format.WIDE_TOKEN_SHARD)
    raise UserError(f"{path}: is none of the files of llmhip or llm.c ({known}, {LOG_NAME}). Check the path.")


def as_text(facts: Facts) -> str:
    def lines(facts: Facts, indent: str) -> Iterator[str]:
        for key, value in facts.items():
            label = indent + key.replace("_", " ")
            if isinstance(value, dict):
                yield label
                yield from lines(value, indent + "  ")
            else:
                yield f"{label:24}{_show(value)}"

    rest = {key: value for key, value in facts.items() if key not in ("path", "kind")}
    return printable("\n".join([f"{facts['path']}: {facts['kind']}", *lines(rest, "  ")]))


def _show(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:g}"
    return "not finite" if value is None else str(value).replace("\n", "\\n")


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


# ---- Files


def _model(path: Path) -> Facts:
    facts = _adapters(path) if holds_adapters(path) else _weights(path)
    require_undamaged(path)
    step, loss = read_best_score(path)
    if step or loss:  # kept by --keep-best
        facts |= {"step": step, "val_loss": _finite(loss)}
    return facts


def _gguf(path: Path) -> Facts:
    from llmhip._gguf.container import read_container  # here, so that no other file imports gguf
    from llmhip._gguf.read import read_contents

    model, tokenizer, *_ = read_contents(container := read_container(path))
    return {
        "architecture": container.settings["general.architecture"],
        "tensor_types": sorted({each.type.name for each in container.tensors.values()}),
        "parameters": model.parameters,
        **model.config.described,
        **_embedder(tokenizer),
    }


def _weights(path: Path) -> Facts:
    model = read_model(path)
    padded_vocab = (
        model.config.padded_vocab if is_safetensors(path) else read_header(path, Format.MODEL_FILE, 3, 5)[6]
    )
    return {
        "precision": model.precision,
        "parameters": model.parameters,
        **model.config.described,
        "padded_vocab": padded_vocab,
    }


def _adapters(path: Path) -> Facts:
    adapters = read_adapters(path)
    return {
        "kind": "adapter file",
        "parameters": adapters.parameters,
        **adapters.settings._asdict(),
        "lora_targets": _targets(path, adapters),
        **adapters.config.described,
    }


def _targets(path: Path, adapters: Adapters) -> str:
    """By the names that the model's own family has for them."""
    base = base_beside(path)
    origin = read_described(base)[1] if base and is_safetensors(base) else None
    return Targets(Names(adapters.config, origin)).for_user(adapters.settings.lora_targets)


def _shard(path: Path) -> Facts:
    tokens = read_shard(path)
    first = tokens[:_PREVIEW_TOKENS].tolist()
    facts: Facts = {"tokens": len(tokens), "highest_id": int(tokens.max()), "first_ids": first}
    if path.with_name(DATA_TOKENIZER).exists():
        pieces = read_tokenizer(path.with_name(DATA_TOKENIZER)).pieces
        if facts["highest_id"] < len(pieces):
            facts["first_text"] = b"".join(pieces[id_] for id_ in first).decode(errors="ignore")
    return facts


def _record_shard(path: Path) -> Facts:
    shard = read_record_shard(path)
    facts: Facts = {
        "records": len(shard.lengths),
        "tokens": len(shard.tokens),
        "scored_tokens": shard.targets,
        "least_seq_len": int(shard.lengths.max()) - 1,
    }
    if shard.is_paired:
        facts |= {"pairs": facts.pop("records") // 2, "least_seq_len": int(shard.lengths.max())}
    if path.with_name(DATA_TOKENIZER).exists():
        facts["first_record"] = first_record(shard, read_tokenizer(path.with_name(DATA_TOKENIZER)).pieces)
    return facts


def _pair_shard(path: Path) -> Facts:
    shard = read_pair_shard(path)
    facts: Facts = {"pairs": len(shard.lengths), "tokens": len(shard.tokens)}
    facts["least_seq_len"] = int(shard.lengths.max())
    if shard.scores is None:
        facts["hard_negatives"] = shard.lengths.shape[1] - 2
    else:
        facts["lowest_score"] = _finite(float(str(shard.scores.min())))
        facts["highest_score"] = _finite(float(str(shard.scores.max())))
    if path.with_name(DATA_TOKENIZER).exists():
        texts = first_pair(shard, read_tokenizer(path.with_name(DATA_TOKENIZER)).pieces)
        facts["first_pair"] = {"first": texts[0], "second": texts[1]}
    return facts


def _embedder(tokenizer: Tokenizer | None) -> Facts:
    if not (embedder := embedder_of(tokenizer)):
        return {}
    defaults = Embedder._field_defaults
    return {
        "embedder": {name: value for name, value in embedder._asdict().items() if value != defaults[name]}
    }


def _tokenizer(path: Path) -> Facts:
    tokenizer = read_tokenizer(path)
    return {"vocab": len(tokenizer.pieces), "end_of_text": tokenizer.end_of_text, **_embedder(tokenizer)}


def _debug_state(path: Path) -> Facts:
    _, B, T = read_header(path, Format.DEBUG_STATE, 2)[:3]
    return {"batch_size": B, "seq_len": T}


def _eval_file(path: Path) -> Facts:
    examples = read_eval_file(path)
    return {"examples": len(examples), "longest_tokens": max(example.length for example in examples)}


def _optimizer_state(path: Path) -> Facts:
    header = read_header(path, Format.OPTIMIZER_STATE, 1, 2)
    return {"step": header[9], "rank": header[2], "ranks": header[1], "master_weights": bool(header[3])}


_READERS: dict[Format, Callable[[Path], Facts]] = {
    Format.MODEL_FILE: _model,
    Format.TOKEN_SHARD: _shard,
    Format.WIDE_TOKEN_SHARD: _shard,
    Format.RECORD_SHARD: _record_shard,
    Format.PAIR_SHARD: _pair_shard,
    Format.TOKENIZER_FILE: _tokenizer,
    Format.DEBUG_STATE: _debug_state,
    Format.EVAL_FILE: _eval_file,
    Format.OPTIMIZER_STATE: _optimizer_state,
}


def _log(path: Path) -> Facts:
    series = read_log(path).series
    facts: Facts = {"steps": max(series.get("trl", {}), default=-1) + 1}
    for key, name in (
        ("loss", "trl"),
        ("val_loss", "tel"),
        ("hellaswag", "eval"),
        *zip(MEASURES, MEASURES, strict=True),
    ):
        if points := series.get(name):
            facts[key] = _finite(points[max(points)])
    if losses := [(loss, step) for step, loss in series.get("tel", {}).items() if math.isfinite(loss)]:
        facts["best_val_loss"], facts["best_step"] = min(losses)
    return facts


# ---- Folders


def is_run(folder: Path) -> bool:
    return (
        (folder / LOG_NAME).exists() or bool(numbered_models(folder)) or model_named(folder / "best").exists()
    )


def _folder(folder: Path) -> Facts:
    if is_run(folder):
        facts = {"kind": "run folder", **_run(folder)}
    elif (folder / "config.json").exists() or describe_peft_folder(str(folder)):
        return _hugging_face(str(folder))
    elif shards := [path for path in sorted(folder.glob("*.bin")) if format_of(path) in _SHARDS]:
        facts = {"kind": "data folder", **_data(shards)}
    else:
        raise UserError(f"{folder}: holds no run, model or token shards. Check the path, or name one file.")
    if (folder / DATA_TOKENIZER).exists():
        facts["tokenizer"] = describe(folder / DATA_TOKENIZER)
    return facts


def _hugging_face(source: str) -> Facts:
    """A folder or a hub name. No weights are downloaded."""
    facts: Facts
    if peft := describe_peft_folder(source):
        rank, alpha, *_ = peft.settings
        facts = {"kind": "PEFT folder", "base": peft.base, "lora": rank, "lora_alpha": alpha}
    else:
        facts = {"kind": "Hugging Face folder", **read_hf_config(source)[0].described}
    is_embedder = (fetch_folder(source, "config.json", PEFT_CONFIG, MODULES) / MODULES).exists()
    return facts | (_embedder(read_hf_tokenizer(source)) if is_embedder else {})


def _run(folder: Path) -> Facts:
    facts = _log(folder / LOG_NAME) if (folder / LOG_NAME).exists() else {}
    facts["saved_steps"] = list(map(step_of, numbered_models(folder)))
    facts["checkpoint_steps"] = checkpoint_steps(folder)
    if name := recorded_name(model_named(folder / "init/model")):
        facts["init"] = name
    if chosen := choose_model(folder):
        facts["model"] = describe(chosen.path)
        if chosen.path in numbered_models(folder):  # the best has its step inside
            facts["model"]["step"] = chosen.step
    return facts


def _data(shards: list[Path]) -> Facts:
    of_chats = {path: read_record_shard(path) for path in shards if format_of(path) == Format.RECORD_SHARD}
    of_pairs = {path: read_pair_shard(path) for path in shards if format_of(path) == Format.PAIR_SHARD}
    tokens = {path: shard.tokens for kind in (of_chats, of_pairs) for path, shard in kind.items()}
    counts = {path.stem: len(tokens[path] if path in tokens else read_shard(path)) for path in shards}
    facts = {"shards": len(counts), "tokens": sum(counts.values())}
    for split in ("train", "val"):
        facts[f"{split}_tokens"] = sum(count for name, count in counts.items() if split in name.split("_"))
    if of_chats:
        facts["records"] = sum(len(shard.lengths) for shard in of_chats.values())
    if of_pairs:
        facts["pairs"] = sum(len(shard.lengths) for shard in of_pairs.values())
    return facts
