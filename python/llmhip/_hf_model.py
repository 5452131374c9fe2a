"""GPT-2 models in Hugging Face's form."""

import re
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the name bfloat16)
import numpy as np
import safetensors.numpy

from llmhip._errors import UserError
from llmhip._hub import fetch_folder, read_json, write_json
from llmhip._model import Array, Config, Model, Precision, Tensor, storage_type

_MODULES = {
    "ln1": "ln_1",
    "qkv": "attn.c_attn",
    "attproj": "attn.c_proj",
    "ln2": "ln_2",
    "fc": "mlp.c_fc",
    "fcproj": "mlp.c_proj",
    "lnf": "ln_f",
}
_CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")

# Config's fields, with their keys in config.json and the values that Transformers assumes.
_SIZES = {
    "layers": ("n_layer", 12),
    "channels": ("n_embd", 768),
    "heads": ("n_head", 12),
    "vocab": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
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


def _key(tensor: Tensor) -> str:
    if tensor.kind in ("wte", "wpe"):
        return f"{tensor.kind}.weight"
    block = "" if tensor.layer is None else f"h.{tensor.layer}."
    return f"{block}{_MODULES[tensor.kind[:-1]]}.{'weight' if tensor.kind.endswith('w') else 'bias'}"


def _flip(tensor: Tensor, values: Array) -> Array:
    """Inside a block, Hugging Face stores matrices as (in, out)."""
    return values if tensor.layer is None else values.T


def _read_config(source: str) -> Config:
    path = fetch_folder(source, "config.json") / "config.json"
    if not path.exists():
        raise UserError(
            f"{source}: holds neither config.json nor model_<step>.bin. "
            "Give a Hugging Face folder, or the -o folder of a finished run."
        )
    settings = read_json(path)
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


def _read_safetensors(source: str) -> dict[str, Array]:
    folder = fetch_folder(source, "model*.safetensors", "model.safetensors.index.json", show_progress=True)
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        paths = {whole}
    elif index.exists():
        paths = {folder / name for name in read_json(index).get("weight_map", {}).values()}
    else:
        raise UserError(f"{source}: has no {whole.name}. Load it in Transformers and call save_pretrained.")
    stored: dict[str, Array] = {}
    for path in paths:
        try:
            stored |= safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: is cut short or damaged ({error}). Copy it again.") from error
    return {key.removeprefix("transformer."): values for key, values in stored.items()}


def read_hf_model(source: str) -> Model:
    config = _read_config(source)  # first, to refuse a model before downloading it
    stored = _read_safetensors(source)
    weights = {}
    for tensor in config.tensors():
        values = stored.pop(_key(tensor), None)
        if values is None or _flip(tensor, values).shape != tensor.shape:
            raise UserError(
                f"{source}: {_key(tensor)} is missing, or has another shape than config.json implies. "
                "Check that the weights and the config belong together."
            )
        weights[tensor.name] = _flip(tensor, values)
    for key, values in stored.items():
        is_tied_head = key == "lm_head.weight" and np.array_equal(values, weights["wte"])
        if not is_tied_head and not _CAUSAL_MASK.fullmatch(key):
            raise UserError(
                f"{source}: has its own {key}, for which the trainer has no place. "
                "Choose a GPT2LMHeadModel whose head is its token embedding."
            )
    return Model(config, weights)


def write_hf_model(folder: Path, model: Model, precision: Precision, end_of_text: int | None) -> None:
    dtype = storage_type(precision)
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": dtype.name,
        **{key: getattr(model.config, field) for field, (key, _) in _SIZES.items()},
        **{option: supported[0] for option, supported in _OPTIONS.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text),
    }
    write_json(folder / "config.json", settings)
    stored = {
        f"transformer.{_key(tensor)}": np.ascontiguousarray(_flip(tensor, model.weights[tensor.name]), dtype)
        for tensor in model.config.tensors()
    }
    try:
        safetensors.numpy.save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it ignores the umask
