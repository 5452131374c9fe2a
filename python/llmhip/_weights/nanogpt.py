"""The checkpoints that nanoGPT's train.py writes.

Their exact GELU becomes the tanh form, which moves GPT-2 124M's loss by about 0.0001.
"""

from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._formats.model import Config, Model
from llmhip._formats.safetensors_file import as_stored
from llmhip._weights.names import Names
from llmhip._weights.pickled import as_arrays, read_pickled
from llmhip._weights.state_dict import assemble_model

_SIZES = ("n_layer", "n_embd", "n_head", "vocab_size", "block_size")  # in the order of Config's fields


def read_nanogpt(path: Path) -> Model:
    checkpoint = read_pickled(path)
    settings = checkpoint.get("model_args") if isinstance(checkpoint, dict) else None
    if not isinstance(settings, dict):
        raise UserError(
            f"{path}: has no model_args, so its number of heads is unknown. "
            "Give a ckpt.pt from nanoGPT's train.py, or a Hugging Face folder."
        )
    for option, value in settings.items():
        if option not in (*_SIZES, "bias", "dropout"):
            raise UserError(
                f"{path}: sets {option!r} to {value!r}, an option that the trainer lacks. "
                "Choose a checkpoint of plain nanoGPT."
            )
    config = Config(*(settings.get(size, 0) for size in _SIZES))
    if config.fault:
        raise UserError(f"{path}: its tensors cannot make up {config}. Correct its sizes.")
    state = as_stored(as_arrays(path, checkpoint.get("model")))
    return assemble_model(
        str(path), Names(config), state, flipped=False, has_biases=settings.get("bias", True)
    )
