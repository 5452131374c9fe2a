"""Models in Hugging Face's form."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from llmhip._base.errors import UserError
from llmhip._base.hub import fetch_folder, read_json, write_json
from llmhip._families import FAMILIES, config_from, settings_for, text_model_in, with_tying
from llmhip._families.gpt2 import spell_gpt2
from llmhip._formats.model import Config, Model, Precision, storage_type
from llmhip._formats.safetensors_file import Stored, as_stored, read_safetensors, write_safetensors
from llmhip._tokenizers.embedder_folder import read_layout
from llmhip._weights.expert_layouts import laid_out
from llmhip._weights.names import HEAD, Names, unwrapped
from llmhip._weights.pickled import as_arrays, read_pickled
from llmhip._weights.state_dict import assemble_model, has_own_head, take_apart

_DRAFT_LAYERS = "mtp_num_hidden_layers"
_TYPE_KEYS = ("dtype", "torch_dtype")
_TEXT_ALONE = (
    "It is the text model alone. To export the vision tower with it, convert the file in its run folder, "
    "beside init/model.safetensors."
)


def read_hf_config(source: str) -> tuple[Config, dict[str, Any] | None]:
    """With the settings that an export is to keep."""
    path = fetch_folder(source, "config.json") / "config.json"
    if not path.exists():
        raise UserError(
            f"{source}: holds neither config.json nor model_<step>.bin. "
            "Give a Hugging Face folder, or the -o folder of a finished run."
        )
    settings = read_json(path)
    return config_from(source, settings), None if settings["model_type"] == "gpt2" else settings


def says_bf16(settings: dict[str, Any]) -> bool:
    """Whether a config.json gives that as the type of its weights."""
    places = settings, settings.get("text_config") or {}
    return any(each.get(key) == "bfloat16" for each in places for key in _TYPE_KEYS)


def _read_safetensors(path: Path) -> dict[str, Stored]:
    return read_safetensors(path).tensors


def _read_pytorch(path: Path) -> dict[str, Stored]:
    return as_stored(as_arrays(path, read_pickled(path)))


def _weight_files(source: str, name: str) -> list[Path]:
    """The file of that name, or the shards that its index lists, or nothing."""
    folder = fetch_folder(source, name.replace(".", "*."), f"{name}.index.json", show_progress=True)
    whole, index = folder / name, folder / f"{name}.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UserError(f"{index}: has no weight_map. Copy it again.")
    paths = sorted({folder / str(shard) for shard in shards.values()})
    for path in paths:
        if not path.is_file():
            raise UserError(f"{index}: lists {path.name!r}, which is not there. Copy the whole folder.")
    return paths


def read_hf_model(source: str) -> Model:
    # These come first, to refuse a model before downloading it.
    is_embedder, (config, origin) = bool(read_layout(source)), read_hf_config(source)
    for name, read in (("model.safetensors", _read_safetensors), ("pytorch_model.bin", _read_pytorch)):
        if paths := _weight_files(source, name):
            state = {key: values for path in paths for key, values in read(path).items()}
            if origin:
                origin = _tied_as_stored(Names(config, origin), origin, state, is_embedder)
                config = config_from(source, origin)
            model = assemble_model(source, Names(config, origin), state, flipped=config.is_gpt2)
            return replace(model, origin=origin)
    raise UserError(
        f"{source}: has neither model.safetensors nor pytorch_model.bin. "
        "Load it in Transformers and call save_pretrained."
    )


def _tied_as_stored(
    names: Names, origin: dict[str, Any], state: dict[str, Stored], is_embedder: bool
) -> dict[str, Any]:
    if is_embedder and not names.config.tied and HEAD not in map(unwrapped, state):  # it is saved with none
        return with_tying(origin, True)
    # A wrapper's config says that they are tied by default. Transformers then goes by the weights.
    if names.wrapper and names.config.tied and has_own_head(names, state):
        return with_tying(origin, False)
    return origin


def precision_in_folder(model: Model) -> Precision | Literal["fp16"]:
    """The type that holds its matrices as they are. Our own files have no fp16, but a folder may."""
    matrices = (model.weights[each.name] for each in model.config.tensors() if each.shape[1:])
    return "fp16" if all(each.dtype.name == "float16" for each in matrices) else model.precision_of_matrices


def write_hf_model(
    folder: Path, model: Model, precision: Precision | None, token_ids: dict[str, Any]
) -> None:
    """With no precision, nothing is rounded."""
    chosen, config = precision or precision_in_folder(model), model.config
    type_ = "float16" if chosen == "fp16" else storage_type(chosen).name
    ids = dict.fromkeys(["bos_token_id", "eos_token_id"]) | token_ids
    if config.is_gpt2:
        settings = spell_gpt2(config) | ids
    elif spelled := settings_for(config, model.origin):
        settings = (
            _as_exported(model, spelled) if spelled is model.origin else spelled | ids | _own_pad(config)
        )
    else:
        raise UserError(
            f"{folder.parent}: no family of Transformers has just these features: {config.descriptor}. "
            "End the name in .safetensors, to keep the model in our own file."
        )
    write_json(folder / "config.json", _typed(settings, type_) | {"dtype": type_})
    # A new model's pad token may have joined its settings, which then describe another model.
    names = Names(config, settings if model.origin else None)
    state = take_apart(model, names, type_)
    for key, tensor in state.items():
        if not precision and len(tensor.shape) == 1:  # a checkpoint in bf16 may keep a few vectors in fp32
            state[key] = tensor._replace(type=type_ if tensor.read().dtype.name == type_ else "float32")
    state = laid_out(state, names.text.family.expert_layout if names.text else "")
    write_safetensors(folder / "model.safetensors", state | as_stored(model.passthrough), {"format": "pt"})


def _as_exported(model: Model, origin: dict[str, Any]) -> dict[str, Any]:
    """It promises no code and no tensors that the export lacks."""
    family, wrapper, read = text_model_in("", origin)
    has_draft = any(unwrapped(key).startswith("mtp.") for key in model.passthrough)
    no_draft = {_DRAFT_LAYERS: 0} if read.settings.get(_DRAFT_LAYERS) and not has_draft else {}
    if wrapper and model.passthrough:
        return origin | {"text_config": origin["text_config"] | no_draft}
    own = {key: value for key, value in read.settings.items() if key != "auto_map" or not family.known_code}
    return own | no_draft | ({"architectures": [family.architecture]} if wrapper else {})


def _typed(settings: dict[str, Any], type_: str) -> dict[str, Any]:
    typed = settings | {key: type_ for key in _TYPE_KEYS if key in settings}
    return typed | {"text_config": _typed(inner, type_)} if (inner := settings.get("text_config")) else typed


def caveat_for_export(model: Model) -> str:
    if model.origin:
        is_alone = model.origin.get("text_config") and not model.passthrough
        return _TEXT_ALONE if is_alone else ""
    spelled = None if model.config.is_gpt2 else settings_for(model.config, None)
    return FAMILIES[spelled["model_type"]].caveat if spelled else ""


def _own_pad(config: Config) -> dict[str, int]:
    return {"pad_token_id": config.pad_token} if config.pad_token >= 0 else {}
