"""How many rows the trainer packs records into, and the length of row that wastes little."""

from bisect import bisect_left, insort
from collections import Counter

Lengths = Counter[int]  # how many records take each number of places, which is one less than their tokens

_LENGTH_STEP, _LENGTHS_TRIED, _FULL_ENOUGH = 16, 16, 0.9


def places_in(lengths: Lengths) -> int:
    return sum(length * count for length, count in lengths.items())


def count_rows(lengths: Lengths, seq_len: int) -> int:
    """Best fit decreasing. A row that takes a record is the best for all of that length that it holds."""
    with_room: Counter[int] = Counter()  # rows, by the room that they have left
    rooms: list[int] = []  # its keys, in order
    total = 0
    for length, left in sorted(lengths.items(), reverse=True):
        while left:
            index = bisect_left(rooms, length)
            is_new = index == len(rooms)
            room = max(seq_len, length) if is_new else rooms[index]
            each = min(room // length, left)
            rows = left // each if is_new else min(left // each, with_room[room])
            left -= rows * each
            if is_new:
                total += rows
            else:
                with_room[room] -= rows
                if not with_room[room]:
                    del rooms[index]
            if not with_room[room := room - each * length]:
                insort(rooms, room)
            with_room[room] += rows
    return total


def tight_seq_len(lengths: Lengths, least: int, most: int) -> int:
    """The first from `least` on whose rows are nearly full, or else the fullest up to twice that."""
    step = _LENGTH_STEP * -(-least // (_LENGTH_STEP * _LENGTHS_TRIED))
    first = -(-least // step) * step
    places = places_in(lengths)

    def fullness(seq_len: int) -> float:
        return min(places / (count_rows(lengths, seq_len) * seq_len), _FULL_ENOUGH)

    return max((min(length, most) for length in range(first, 2 * first, step)), key=fullness)
