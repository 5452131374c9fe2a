"""Which pairs share a text. That decides what can be held out, and how often a batch meets a twin.

Texts are known by their keys, in a row for each pair.
"""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Rows = NDArray[np.intp]

USUAL_VAL_PAIRS = 1000
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def pair_keys(keys: Keys) -> Keys:
    """One for each pair, whichever of its texts comes first."""
    return np.asarray(keys[:, 0] + keys[:, 1], np.uint64)


def hold_out(keys: Keys, wanted: int) -> tuple[Rows, str]:
    """From half as many as are wanted to all, or none. It adds what training may still have of them.

    Groups go whole, by their hashes, so the choice does not depend on the order of the data.
    """
    groupings = {
        "": _linked(keys[:, :2]),
        "second texts": keys[:, 0],
        "first texts": keys[:, 1],
        "texts": pair_keys(keys),
    }
    for shared, groups in groupings.items():
        names, sizes = np.unique(groups * _MIXER, return_counts=True)
        taken, room = [], wanted
        for name, size in zip(names[sizes <= wanted], sizes[sizes <= wanted].tolist(), strict=True):
            if size <= room:
                taken.append(name)
                room -= size
            if not room:
                break
        rows = np.flatnonzero(np.isin(groups * _MIXER, np.array(taken, np.uint64)))
        if 2 * room <= wanted and not (shared and _twins_left(keys, rows)):
            return rows, shared
    return np.zeros(0, np.intp), ""


def _twins_left(keys: Keys, rows: Rows) -> bool:
    """Whether some of those pairs are among the others too, turned round."""
    whole = pair_keys(keys)
    return bool(np.isin(whole[rows], np.delete(whole, rows)).any())


def _linked(keys: Keys) -> Keys:
    """For each pair, the lowest key that a chain of shared texts leads to."""
    texts, numbers = np.unique(keys, return_inverse=True)
    numbers, leaders = numbers.reshape(keys.shape), np.arange(len(texts))
    while ((ends := leaders[numbers])[:, 0] != ends[:, 1]).any():
        np.minimum.at(leaders, ends.max(1), ends.min(1))
        while (leaders != (further := leaders[leaders])).any():
            leaders = further
    return np.asarray(texts[ends[:, 0]], np.uint64)


def share_meeting_a_twin(keys: Keys, batch_size: int) -> float:
    """Of the pairs in a random batch, those that find their anchor or their positive in another."""
    others = np.zeros(len(keys))
    for column in (keys[:, 0], keys[:, 1]):
        _, numbers, counts = np.unique(column, return_inverse=True, return_counts=True)
        others = np.maximum(others, counts[numbers] - 1)
    is_alone = np.ones(len(keys))
    for drawn in range(1, min(batch_size, len(keys))):
        is_alone *= np.maximum(1 - others / (len(keys) - drawn), 0)
    return 1 - float(is_alone.mean())
