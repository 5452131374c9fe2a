"""Embedders in sentence-transformers' form."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.hub import fetch_folder, read_json, write_json
from llmhip._base.tasks import PAIR_TASKS
from llmhip._formats.model import Config
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.embedders import EMBEDDER, ORIGINALS, Embedder, embedder_of
from llmhip._tokenizers.tokenizer_files import SETTINGS, TEMPLATE, TokenizerFiles

MODULES = "modules.json"
_READING, _GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
_TASK_KEY = "llmhip_task"
_USUAL_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
# Ours, by the library's names. Its older files have a key of _POOLING_KEYS for each, which all versions read.
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first", "lasttoken": "last"}
_POOLING_KEYS = {
    "mean": "pooling_mode_mean_tokens",
    "first": "pooling_mode_cls_token",
    "last": "pooling_mode_lasttoken",
}
_USUAL_PADS = ("[PAD]", "<pad>")  # which the classes of BERT and RoBERTa need no setting to name
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")

# Keys of _READING whose arguments go to Transformers, where they override config.json.
_MODEL_ARGUMENTS = ("config_args", "config_kwargs", "model_args", "model_kwargs")
_IDLE_ARGUMENTS = ("attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "use_cache")
_TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
# Any other key of _READING must be unset, or have its value in _PLAIN_READING.
_UNDERSTOOD = ("max_seq_length", "unpad_inputs", *_MODEL_ARGUMENTS)
_PLAIN_READING = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


class Module(NamedTuple):
    kind: str
    path: str


class Layout(NamedTuple):
    """What a folder says beside its model and its tokenizer."""

    folder: Path
    modules: list[Module]
    reading: dict[str, Any]
    general: dict[str, Any]


def read_layout(source: str) -> Layout | None:
    """None if it is no embedder. Refuses one that lacks a part, or whose model is not as config.json says."""
    folder = fetch_folder(source, "config.json", SETTINGS, MODULES, _READING, _GENERAL)
    if not (folder / MODULES).exists():
        for name in (_READING, _GENERAL):
            if (folder / name).exists():
                raise UserError(f"{source}: has {name}, but no {MODULES}. Copy the whole folder.")
        return None
    modules = _read_modules(folder / MODULES)
    fetch_folder(source, MODULES, *(f"{module.path}/*" for module in modules if module.path))
    for kind, path in modules[1:]:
        if kind in ("Pooling", "Dense") and not (folder / path / "config.json").is_file():
            raise UserError(
                f"{source}: lacks {path}/config.json, which {MODULES} lists. Copy the whole folder."
            )
    reading, general = (
        read_json(folder / name) if (folder / name).exists() else {} for name in (_READING, _GENERAL)
    )
    for key in _MODEL_ARGUMENTS:
        if arguments := _without_idle_arguments(reading.get(key)):
            raise UserError(
                f"{Path(source, _READING)}: sets {key} to {repr(arguments)[:80]}, but llmhip reads the "
                "model's settings only from config.json. Move them there."
            )
    return Layout(folder, modules, reading, general)


def _read_modules(path: Path) -> list[Module]:
    try:
        listed = [(module["type"] + "", Path(module["path"])) for module in json.loads(path.read_bytes())]
        body = listed[0][1]
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise UserError(f"{path}: lists no modules. Copy or save it again.") from error
    for type_, folder in listed:
        if not type_.startswith("sentence_transformers."):
            raise UserError(
                f"{path}: lists {type_[:60]!r}, which is custom code that llmhip cannot run. "
                "Use the model in sentence-transformers."
            )
        if not _stays_inside(folder):
            raise UserError(f"{path}: has the path {str(folder)[:60]!r}, outside its folder. Correct it.")
    if body.parts:
        raise UserError(
            f"{path}: has the model in {str(body)[:60]!r}, but llmhip needs it at the top of the folder. "
            "Load it in sentence-transformers and save it again."
        )
    return [Module(type_.rpartition(".")[2], "/".join(folder.parts)) for type_, folder in listed]


def _stays_inside(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts


def _without_idle_arguments(arguments: object) -> object:
    if not isinstance(arguments, dict):
        return arguments
    return {name: value for name, value in arguments.items() if name not in _IDLE_ARGUMENTS}


def read_embedder_files(source: str, files: dict[str, bytes], context: object) -> dict[str, bytes]:
    """What to add to a tokenizer's `files`. `context` is as config.json has it."""
    if not (layout := read_layout(source)):
        return {}
    folder, modules, reading, general = layout
    pooling = next(
        (read_json(folder / path / "config.json") for kind, path in modules if kind == "Pooling"), {}
    )
    read, limits = TokenizerFiles(files), [reading.get("max_seq_length")]
    limits = limits if limits[0] else [read.settings.get("model_max_length"), context]
    similarity, unsupported = general.get("similarity_fn_name"), _unsupported(layout, pooling, read)
    embedder = Embedder(
        max_length=min((limit for limit in limits if type(limit) is int and 0 < limit < 2**31), default=0),
        task=general[_TASK_KEY] if general.get(_TASK_KEY) in PAIR_TASKS else None,
        normalizes=modules[-1].kind == "Normalize",
        unsupported=unsupported,
        prompts=_prompts(Path(source, _GENERAL), general),
        default_prompt_name=general.get("default_prompt_name"),
        skips_prompt=not pooling.get("include_prompt", True) and not unsupported,
        similarity=similarity if similarity in _SIMILARITIES else "cosine",
        pooling=_POOLINGS.get(_pooling_mode(pooling), "mean"),
    )
    return {EMBEDDER: embedder.stored} | (_originals(layout) if unsupported else {})


def _prompts(path: Path, general: dict[str, Any]) -> dict[str, str] | None:
    prompts, default = general.get("prompts") or {}, general.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise UserError(f"{path}: its prompts are not texts by name. Correct them.")
    if default not in (None, "query", "document", *prompts):
        raise UserError(f"{path}: its default_prompt_name is not one of its prompts. Correct it.")
    return {name: text or "" for name, text in prompts.items()} or None


def _pooling_mode(pooling: dict[str, Any]) -> str:
    """With + between several, whose vectors would be joined."""
    older = [key.removeprefix("pooling_mode_") for key in pooling if "_mode_" in key and pooling[key]]
    mode = pooling.get("pooling_mode") or older or "mean"
    return "+".join(map(str, mode)) if isinstance(mode, list) else str(mode)


def _unsupported(layout: Layout, pooling: dict[str, Any], tokenizer: TokenizerFiles) -> str:
    kinds, general = [module.kind for module in layout.modules], layout.general
    mode = _pooling_mode(pooling)
    reading = {
        key: _without_idle_arguments(value) if key in _TOKENIZER_ARGUMENTS else value
        for key, value in layout.reading.items()
        if key not in _UNDERSTOOD and value != _PLAIN_READING.get(key)
    }
    if reading.get("do_lower_case") and tokenizer.lowers_case:  # as in BGE, where it changes nothing
        del reading["do_lower_case"]
    model_type = general.get("model_type", "SentenceTransformer")
    found = {
        f"the modules {', '.join(kinds)}": kinds not in (list(_USUAL_PATHS)[:2], list(_USUAL_PATHS)),
        f"the class {model_type}": model_type != "SentenceTransformer",
        f"{mode} pooling": mode not in _POOLINGS,
        "a chat template around each text": "message" in str(reading.get("modality_config")),
        **reading,
        "truncate_dim": general.get("truncate_dim"),
    }
    return next((what[:100] for what, is_there in found.items() if is_there), "")


def _originals(layout: Layout) -> dict[str, bytes]:
    folder = layout.folder
    paths = [folder / name for name in (MODULES, _READING, _GENERAL)]
    paths += [path for module in layout.modules if module.path for path in (folder / module.path).rglob("*")]
    return {f"{ORIGINALS}{path.relative_to(folder)}": path.read_bytes() for path in paths if path.is_file()}


def write_embedder_files(folder: Path, tokenizer: Tokenizer, config: Config) -> None:
    """Beside the tokenizer's own, and under the names that every version of sentence-transformers reads."""
    if not (embedder := embedder_of(tokenizer)):
        return
    if embedder.unsupported:
        _write_originals(folder, tokenizer)
        return
    modules = list(_USUAL_PATHS.items())[: 3 if embedder.normalizes else 2]
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    (folder / MODULES).write_text(json.dumps(listed, indent=2) + "\n", "utf-8")
    longest = embedder.longest(config.context)
    write_json(folder / _READING, {"max_seq_length": longest, "do_lower_case": False})
    general = {
        "prompts": embedder.prompts or {},
        "default_prompt_name": embedder.default_prompt_name,
        "similarity_fn_name": embedder.similarity,
        _TASK_KEY: embedder.task,
    }
    write_json(folder / _GENERAL, general)
    pooling = {"word_embedding_dimension": config.channels, _POOLING_KEYS["mean"]: False}
    pooling[_POOLING_KEYS[embedder.pooling]] = True
    if embedder.skips_prompt:  # older versions refuse the key
        pooling["include_prompt"] = False
    (folder / _USUAL_PATHS["Pooling"]).mkdir()
    write_json(folder / _USUAL_PATHS["Pooling"] / "config.json", pooling)
    _fit_tokenizer(folder, tokenizer, embedder, longest)
    _read_text_alone(folder)


def _write_originals(folder: Path, tokenizer: Tokenizer) -> None:
    for name, content in tokenizer.files.items():
        if name.startswith(ORIGINALS) and _stays_inside(path := Path(name.removeprefix(ORIGINALS))):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


def _fit_tokenizer(folder: Path, tokenizer: Tokenizer, embedder: Embedder, longest: int) -> None:
    """A batch there needs padding, which on the left would move a text. A template could wrap it."""
    read, settings = TokenizerFiles(tokenizer.files), read_json(folder / SETTINGS)
    settings |= {"model_max_length": longest, "padding_side": "right", "truncation_side": read.cut_side}
    if read.named_id("pad_token") is None:
        usual = [token for token in _USUAL_PADS if read.backend.token_to_id(token) is not None]
        settings["pad_token"] = usual[0] if usual else read.backend.id_to_token(tokenizer.end_of_text)
    if embedder.spells_markers:
        settings["split_special_tokens"] = True
    settings.pop("chat_template", None)
    write_json(folder / SETTINGS, settings)
    for name in (TEMPLATE, "chat_template.json"):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)


def _read_text_alone(folder: Path) -> None:
    """Or sentence-transformers opens a multimodal model's processor, which needs torchvision."""
    path, config = folder / "processor_config.json", folder / "config.json"
    if any(folder.glob("*processor_config.json")) or (
        config.exists() and read_json(config).get("text_config")
    ):
        settings = read_json(path) if path.exists() else {}
        settings.pop("chat_template", None)
        write_json(path, settings | {"processor_class": "PreTrainedTokenizerFast"})
