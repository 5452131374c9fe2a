"""A small Hugging Face folder with a tokenizer of its own, made without the code under test."""

import tokenizers
import torch
import transformers

from tests.support.helpers import transformers_model

TEXT = "A naïve café,\n  they'll say 🙂 of the cat that sat on the mat.\n"


def save_small_model(folder, **settings):
    """Returns the model and the tokenizer, as Transformers has them."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT * 2], 280, show_progress=False, special_tokens=["<|endoftext|>"])
    model = transformers_model(vocab_size=trained.get_vocab_size(), **settings)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()  # with random ones, one token is the likeliest after every text
    model.save_pretrained(folder)
    trained.save_model(str(folder))
    return model, transformers.AutoTokenizer.from_pretrained(folder)
