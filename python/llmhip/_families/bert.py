"""BERT, and RoBERTa and XLM-RoBERTa, whose positions start after the padding token's id."""

from llmhip._families.family import Family
from llmhip._families.reader import Reader, Settings
from llmhip._families.transformer import read_pad_token
from llmhip._formats.model import LIMITS, Config

_DEFAULTS = {
    "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
    "hidden_act": "gelu", "pad_token_id": 0,
}  # fmt: skip
_SIZES = {
    "layers": "num_hidden_layers", "channels": "hidden_size", "heads": "num_attention_heads",
    "vocab": "vocab_size", "context": "max_position_embeddings", "mlp": "intermediate_size",
    "token_types": "type_vocab_size",
}  # fmt: skip
_ACTIVATIONS = {"gelu": "exact_gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "silu": "silu"}
_MODULES = {
    "wte": "embeddings.word_embeddings", "wpe": "embeddings.position_embeddings",
    "wtt": "embeddings.token_type_embeddings", "embedding_norm": "embeddings.LayerNorm",
    "layers": "encoder.layer", "q": "attention.self.query", "k": "attention.self.key",
    "v": "attention.self.value", "attproj": "attention.output.dense", "ln2": "attention.output.LayerNorm",
    "fc": "intermediate.dense", "fcproj": "output.dense", "output_norm": "output.LayerNorm",
}  # fmt: skip


def _read_bert(read: Reader) -> Settings:
    read.choice("position_embedding_type", {"absolute": 1, None: 1})
    for key in ("is_decoder", "add_cross_attention"):
        read.choice(key, {False: 0, None: 0})
    sizes = {name: read.count(key, LIMITS.get(name, 2**14)) for name, key in _SIZES.items()}
    return sizes | {
        **{"bidirectional": 1, "normed_residual": 1},
        "norm_eps": read.number("layer_norm_eps"),
        "activation": read.choice("hidden_act", _ACTIVATIONS),
        "pad_token": read_pad_token(read, sizes["vocab"]),
    }


def _read_roberta(read: Reader) -> Settings:
    """A <pad> typed in a text takes a position here, while in Transformers it does not."""
    features = _read_bert(read)
    first = read.count("pad_token_id", features["context"] - 2, least=0) + 1
    return features | {"first_position": first, "context": features["context"] - first}


def _spell(config: Config) -> Settings:
    return {key: config.values[name] for name, key in _SIZES.items()} | {
        "max_position_embeddings": config.first_position + config.context,
        "layer_norm_eps": config.norm_eps,
        "hidden_act": next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation),
        "pad_token_id": config.pad_token if config.pad_token >= 0 else None,
    }


BERT = Family(
    "BertModel",
    _DEFAULTS,
    _read_bert,
    _spell,
    body="bert",
    modules=_MODULES,
    passthrough=("pooler.", "cls."),
    needs_whole_heads=True,
)
ROBERTA = BERT._replace(
    architecture="RobertaModel",
    defaults=_DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1},
    read=_read_roberta,
    body="roberta",
    passthrough=("pooler.", "lm_head."),
)
XLM_ROBERTA = ROBERTA._replace(architecture="XLMRobertaModel", defaults=_DEFAULTS | {"pad_token_id": 1})
