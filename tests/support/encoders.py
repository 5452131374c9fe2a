"""Small random models whose attention goes both ways, made by Transformers, and tokenizers for them."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from tests.support.families import SIZES, family_model, save_family
from tests.support.small_model import TEXT

# The settings that make a family of decoders bidirectional. Both windows are shorter than the tests' texts.
DECODERS = {"gemma3_text": {"use_bidirectional_attention": True}, "qwen2": {"is_causal": False}}
POOLINGS = {"mean": "mean", "first": "cls", "last": "lasttoken"}  # ours, and sentence-transformers'


def encoder_model(family, size="odd", **settings):
    """With no head. Every weight matters, and activations keep a size of about 1."""
    if family in DECODERS:
        return family_model(family, size, **DECODERS[family] | settings).model
    torch.manual_seed(0)
    sizes = {key: SIZES[size][key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
    usual = {"vocab_size": 67, "num_hidden_layers": 2, "max_position_embeddings": 40, "layer_norm_eps": 1e-3}
    config = transformers.AutoConfig.for_model(family, **sizes | usual | settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            else:
                weight += 0.2 * torch.randn_like(weight)
    return model


def _tokenizer_of(family):
    if family == "bert":
        trained = tokenizers.BertWordPieceTokenizer()
        trained.train_from_iterator([TEXT * 2], 90, show_progress=False)
        return transformers.BertTokenizer(trained.get_vocab())
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "xlm-roberta":
        pieces = ["▁", "▁the", "▁be", "▁to", "▁is", "at", "th", "on", *sorted(set(TEXT) - set(" \n"))]
        scored = [(piece, -2 - 1.01**rank) for rank, piece in enumerate(pieces)]
        return transformers.XLMRobertaTokenizer([*((token, 0.0) for token in special), *scored])
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT * 2], 280, show_progress=False, special_tokens=special)
    merges = json.loads(trained.to_str())["model"]["merges"]
    return transformers.RobertaTokenizer(trained.get_vocab(), list(map(tuple, merges)))


def save_encoder(folder, family, pooling="mean", size="odd", prompts=None, **settings):
    """As sentence-transformers saves it, and loads it again. The model alone is in ./base."""
    if family in DECODERS:
        _, tokenizer = save_family("base", family, size=size, **DECODERS[family] | settings)
        tokenizer.chat_template, tokenizer.pad_token = None, "</s>"
        Path("base/chat_template.jinja").unlink()
    else:
        tokenizer = _tokenizer_of(family)
        encoder_model(family, size, vocab_size=len(tokenizer)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    body = Transformer("base", max_seq_length=30)
    modules = [body, Pooling(body.get_embedding_dimension(), POOLINGS[pooling]), Normalize()]
    default = next(iter(prompts or ()), None)
    model = SentenceTransformer(modules=modules, device="cpu", prompts=prompts, default_prompt_name=default)
    model.save(folder, create_model_card=False)
    return SentenceTransformer(folder, device="cpu", local_files_only=True)
