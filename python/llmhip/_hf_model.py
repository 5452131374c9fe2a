"""GPT-2 models in Hugging Face's form."""

import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the name bfloat16)
import numpy as np
import safetensors.numpy

from llmhip._errors import UserError
from llmhip._hub import fetch_folder, read_json, write_json
from llmhip._model import Array, Config, Model, Precision, storage_type
from llmhip._pickled import as_arrays, read_pickled
from llmhip._state_dict import assemble_model, flip, key_of

_ADAPTER = "adapter_config.json"
# Config's fields, with their keys in config.json and the values that Transformers assumes.
_SIZES = {
    "layers": ("n_layer", 12),
    "channels": ("n_embd", 768),
    "heads": ("n_head", 12),
    "vocab": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
}
# Other names under which Transformers takes the same sizes.
_ALIASES = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
# Options that change the mathematics, with the values that the trainer computes, the default first.
_OPTIONS: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
}


def read_hf_config(source: str) -> Config:
    path = fetch_folder(source, "config.json", _ADAPTER) / "config.json"
    for adapter in (path.with_name(_ADAPTER), *path.parent.glob("adapter_model.*")):
        if adapter.exists():
            raise UserError(
                f"{Path(source, adapter.name)}: is a LoRA or other adapter, which llmhip cannot load. "
                "Merge it with PEFT's merge_and_unload and save that, or move it away to use the base alone."
            )
    if not path.exists():
        raise UserError(
            f"{source}: holds neither config.json nor model_<step>.bin. "
            "Give a Hugging Face folder, or the -o folder of a finished run."
        )
    settings = read_json(path)
    settings |= {key: settings[alias] for alias, key in _ALIASES.items() if alias in settings}
    if (model_type := settings.get("model_type")) != "gpt2":
        raise UserError(f"{source}: its model_type is {model_type!r}, not 'gpt2'. Choose a GPT-2 model.")
    config = Config(**{field: settings.get(key, default) for field, (key, default) in _SIZES.items()})
    if not config.is_valid:
        raise UserError(f"{path}: describes no possible model: {config.descriptor}. Correct its sizes.")
    for option, supported in (_OPTIONS | {"n_inner": [4 * config.channels, None]}).items():
        if settings.get(option, supported[0]) not in supported:
            raise UserError(
                f"{source}: sets {option} to {settings[option]!r}, but the trainer has only "
                f"{supported[0]!r}. Choose a model without that option."
            )
    return config


def _read_safetensors(path: Path) -> dict[str, Array]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path}: is cut short or damaged ({error}). Copy it again.") from error
    except (TypeError, AttributeError) as error:  # how it reports a type that numpy lacks
        raise UserError(f"{path}: is quantized ({error}). Choose the original model.") from error


def _read_pytorch(path: Path) -> dict[str, Array]:
    return as_arrays(path, read_pickled(path))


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
    config = read_hf_config(source)  # first, to refuse a model before downloading it
    for name, read in (("model.safetensors", _read_safetensors), ("pytorch_model.bin", _read_pytorch)):
        if paths := _weight_files(source, name):
            state = {key: values for path in paths for key, values in read(path).items()}
            return assemble_model(source, config, state, flipped=True)
    raise UserError(
        f"{source}: has neither model.safetensors nor pytorch_model.bin. "
        "Load it in Transformers and call save_pretrained."
    )


def write_hf_model(folder: Path, model: Model, precision: Precision, token_ids: dict[str, Any]) -> None:
    dtype = storage_type(precision)
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": dtype.name,
        **{key: getattr(model.config, field) for field, (key, _) in _SIZES.items()},
        **{option: supported[0] for option, supported in _OPTIONS.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        **token_ids,
    }
    write_json(folder / "config.json", settings)
    stored = {
        f"transformer.{key_of(tensor)}": np.ascontiguousarray(flip(tensor, model.weights[tensor.name]), dtype)
        for tensor in model.config.tensors()
    }
    try:
        safetensors.numpy.save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it ignores the umask
