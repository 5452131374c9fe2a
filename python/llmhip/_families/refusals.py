"""What any config.json may have, and what makes it another model than its family's."""

from llmhip._base.errors import UserError
from llmhip._families.reader import Reader

_FEATURES = {
    "use_bidirectional_attention": "bidirectional attention",
    "attention_chunk_size": "attention in chunks",
    "is_encoder_decoder": "an encoder and a decoder",
    "per_layer_config": "settings that differ by layer",
    "configuration_files": "settings in other files",
    "transformers_weights": "weights under a file name of its own",
}


def _is_gemmas_own(read: Reader, key: str) -> bool:
    """Their readers honour these. "vision" is for a picture's tokens, and leaves text causal."""
    if read.settings.get("model_type") == "gemma3_text":
        return key == "use_bidirectional_attention"
    is_gemma4 = str(read.settings.get("model_type")).startswith("gemma4")
    return is_gemma4 and (key == "per_layer_config" or read.settings[key] == "vision")


def require_plain(read: Reader, known_code: tuple[str, ...] = (), *, takes_is_causal: bool = False) -> None:
    is_causal = read.settings.get("is_causal", True)
    if not is_causal and not (takes_is_causal and is_causal is False):  # Transformers half heeds a null
        raise read.lacks("is_causal", "bidirectional attention")
    for key, what in _FEATURES.items():
        if read.settings.get(key) and not _is_gemmas_own(read, key):
            raise read.lacks(key, what)
    if read.settings.get("quantization_config"):
        method = read.inner("quantization_config", {}).settings.get("quant_method", "bitsandbytes")
        raise read.lacks(
            "quantization_config",
            f"weights that are quantized by {repr(method)[:40]}",
            "Choose the 16-bit model that it was made from. To train that in 4 bits: --lora 16 --base-bits 4",
        )
    # In a fine-tune, each class follows the name of the repository that holds it, and "--".
    code = {name: str(path).split("--")[-1] for name, path in read.inner("auto_map", {}).settings.items()}
    if custom := [name for name in code if name != "AutoTokenizer" and code[name] not in known_code]:
        raise UserError(
            f"{read.source}: its auto_map names custom code for {custom[0][:40]}, which llmhip cannot run. "
            "If that code computes what Transformers' own class does, remove auto_map from config.json."
        )
