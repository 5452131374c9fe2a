"""Random models and tokens, made so that no mistake in a trainer can hide behind a 0 or a 1."""

import numpy as np

from llmhip._model import Config, Model
from llmhip._shards import Tokens

SMALL = Config(layers=2, channels=128, heads=2, vocab=257, context=1024)


def random_model(config: Config, seed: int = 0) -> Model:
    """Unlike a fresh GPT-2 it has biases, uneven layer norms, and attention that is far from uniform."""
    generator = np.random.default_rng(seed)
    weights = {}
    for tensor in config.tensors():
        mean = 1.0 if tensor.kind in ("ln1w", "ln2w", "lnfw") else 0.0
        deviation = tensor.shape[1] ** -0.5 if len(tensor.shape) == 2 else 0.1
        weights[tensor.name] = mean + deviation * generator.standard_normal(tensor.shape, np.float32)
    return Model(config, weights)


def random_tokens(vocab: int, count: int, seed: int = 0) -> Tokens:
    """Zipf's law, as in text: ids repeat within a batch, and there is something to learn."""
    generator = np.random.default_rng(seed)
    frequency = 1 / generator.permutation(np.arange(1, vocab + 1))
    return generator.choice(vocab, count, p=frequency / frequency.sum()).astype(np.uint16)
