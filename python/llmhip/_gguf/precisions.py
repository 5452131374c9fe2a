"""Which type each tensor is stored in, as llama-quantize chooses."""

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from llmhip._formats.model import Config
from llmhip._gguf.layout import LAYER_INPUTS
from llmhip._gguf.weights import Weight

# The type of most matrices, that of the head, and the file's label.
PRECISIONS = {
    "fp32": (Type.F32, Type.F32, LlamaFileType.ALL_F32),
    "fp16": (Type.F16, Type.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, Type.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_0": (Type.Q4_0, Type.Q8_0, LlamaFileType.MOSTLY_Q4_0),
    "q4_k_m": (Type.Q4_K, Type.Q6_K, LlamaFileType.MOSTLY_Q4_K_M),
}
_IN_BLOCKS_OF_32 = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_VALUES = ("attn_v", "attn_qkv")


def types_for(weights: list[Weight], precision: str, architecture: str, config: Config) -> list[Type]:
    usual, of_head, _ = PRECISIONS[precision]
    is_tied = all(each.name != "output.weight" for each in weights)
    own = dict.fromkeys(["token_embd.weight", LAYER_INPUTS] if is_tied else ["output.weight"], of_head)
    own |= _wider_in_the_mix(weights, architecture, config) if usual == Type.Q4_K else {}
    return [Type.F32 if x.needs_fp32 else _fitted(own.get(x.name, usual), x.shape[-1]) for x in weights]


def _fitted(type_: Type, row: int) -> Type:
    """A row must be whole blocks."""
    choices = type_, _IN_BLOCKS_OF_32.get(type_, type_), Type.F16
    return next(each for each in choices if row % GGML_QUANT_SIZES[each][0] == 0)


def _wider_in_the_mix(weights: list[Weight], architecture: str, config: Config) -> dict[str, Type]:
    """The matrices of Q4_K_M's layers that get more than Q4_K, by name."""
    places = (
        each.name.split(".") for each in weights if each.name.startswith("blk.") and not each.needs_fp32
    )
    in_layers = [(int(layer), module) for _, layer, module, _ in places]
    with_values = sorted(layer for layer, module in in_layers if module in _VALUES)
    has_shared_heads = architecture == "llama" and config.kv_heads != config.heads
    is_70b = config.layers == 80 and (has_shared_heads or architecture == "qwen2")

    def type_of(layer: int, module: str) -> Type:
        if config.experts == 8 and module in (*_VALUES, "attn_k", "attn_output"):  # made for Mixtral
            return Type.Q5_K if module == "attn_output" else Type.Q8_0
        if module in _VALUES and _gets_more_bits(with_values.index(layer), len(with_values)):
            return Type.Q6_K
        if module.startswith("ffn_down") and _gets_more_bits(layer, config.layers):
            return Type.Q6_K
        return Type.Q5_K if module in _VALUES and is_70b else Type.Q4_K

    return {f"blk.{layer}.{module}.weight": type_of(layer, module) for layer, module in in_layers}


def _gets_more_bits(index: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third one between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
