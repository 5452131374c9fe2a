"""A reader of pair shards, and pairs that a tiny model can learn."""

import random
from pathlib import Path

import numpy as np

TOPICS = ["ab", "cd", "ef", "gh"]


def pairs_in(folder, split="train"):
    """Each as the ids of its texts, then its score if it has one."""
    pairs = []
    for path in sorted(Path(folder).glob(f"{split}_*.bin")):
        words = np.fromfile(path, "<u4")
        magic, version, tokens, count, width, scored, *rest = words[:256].tolist()
        assert (magic, version, any(rest)) == (20261231, 1, False)
        ids, lengths, scores = np.split(words[256:], [tokens, tokens + count * width])
        assert len(scores) == count * scored
        texts = [text.tolist() for text in np.split(ids, np.cumsum(lengths)[:-1])]
        pairs += [
            (texts[i * width : (i + 1) * width], *scores.view("<f4")[i : i + 1].tolist())
            for i in range(count)
        ]
    return pairs


def topic_pairs(count, seed=0):
    """First and second texts spell a topic with different letters, so only training can relate them."""
    generator = random.Random(seed)

    def text(letter):
        return "".join(generator.choices(letter * 3 + "xyz ", k=generator.randint(6, 14))) + letter

    drawn = (
        (generator.randrange(4), generator.random() < 0.5, generator.randint(1, 3)) for _ in range(count)
    )
    return [
        {
            "sentence1": text(TOPICS[i][0]),
            "sentence2": text(TOPICS[(i + step * (not same)) % 4][1]),
            "score": int(same),
        }
        for i, same, step in drawn
    ]
