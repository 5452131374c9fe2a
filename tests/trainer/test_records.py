"""Shards of records: how they are packed and served, and how bad ones are refused."""

import collections
import struct

import numpy as np
import pytest

from tests.support.adapters import random_records, write_records


def rows_by_best_fit(lengths, room):
    rows = []
    for places in sorted((length - 1 for length in lengths), reverse=True):
        if fitting := [left for left in rows if left >= places]:
            rows[rows.index(min(fitting))] -= places
        else:
            rows.append(room - places)
    return len(rows)


@pytest.mark.parametrize("seed", range(6))
def test_records_are_packed_by_best_fit_and_each_is_served_once(tiny, seed):
    generator, T = np.random.default_rng(seed), 40
    lengths = generator.integers(2, generator.choice([8, 25, T + 2]), 90).tolist()
    records, rows = random_records(lengths, seed=seed), rows_by_best_fit(lengths, T)
    write_records(tiny.folder / "records_0.bin", records[:30])
    write_records(tiny.folder / "records_1.bin", records[30:])
    flags = f"-e layers=1,channels=8,heads=1,vocab=65 -i records_*.bin -t {T}"
    assert tiny(f"{flags} -b 1 --stop-at 1").of("start", "steps") == [rows]

    tiny(f"{flags} -b {rows} -x 1 --dump-state state.bin")
    inputs, targets = np.fromfile(tiny.folder / "state.bin", np.int32, 2 * rows * T, offset=1024).reshape(
        2, -1
    )
    served = collections.Counter(zip(inputs[targets >= 0], targets[targets >= 0], strict=True))
    assert served == collections.Counter(
        (ids[at - 1], ids[at]) for ids, scored in records for at in np.flatnonzero(scored)
    )


def test_what_follows_the_last_target_is_not_computed(tiny):
    write_records(
        tiny.folder / "records.bin", [(np.arange(length), np.arange(length) > 0) for length in (60, 9, 8)]
    )
    flags = "-e layers=1,channels=8,heads=1,vocab=65 -i records.bin -t 64 -b 1 -d 192 -x 3 -l 1e-2"
    apart, together = tiny(f"{flags} --pack 8 --profile"), tiny(flags)
    assert {shape for shape in apart.of("profile", "shape") if shape.endswith("x8x24")} == {
        "64x8x24",
        "8x8x24",
    }
    assert apart.losses == pytest.approx(together.losses, rel=1e-5)
    one_at_a_time = tiny(f"{flags} -d 64 --pack 8 -l 0 -x 6")  # a longer row leaves no gradient behind
    assert sorted(one_at_a_time.of("step", "norm")[:3]) == sorted(one_at_a_time.of("step", "norm")[3:])


def test_each_pass_pairs_records_anew(tiny):
    write_records(
        tiny.folder / "records.bin", [(ids, np.arange(5) > 0) for ids, _ in random_records([5] * 16)]
    )
    losses = np.reshape(tiny("-i records.bin -b 1 -l 0 --epochs 2").losses, (2, 8))
    assert losses[0].sum() == pytest.approx(losses[1].sum(), rel=1e-6)
    assert np.abs(np.sort(losses[0]) - np.sort(losses[1])).max() > 1e-3


def damage(offset, value):
    return lambda data: (
        data[:offset] + struct.pack("<I", value) + (data[offset + 4 :] if offset != -4 else b"")
    )


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (bytes, "-t 4", "has a record of 9 tokens, and a record is never cut. Raise -t from 4 to 8"),
        (bytes, "-i [rv]*.bin", "val.bin: holds plain text, but records.bin does not"),
        (damage(-4, 8), "", "its records do not add up"),
        (damage(-4, 2**32 - 1), "", "its records do not add up"),
        (damage(12, 0), "", "lists 0 records"),
        (damage(1028, 7), "", "its record 1 has no token to score"),
        (damage(1028, 2**31 + 257), "", "has id 257"),
        (lambda data: data[:-4], "", "bytes for them"),
    ],
)
def test_bad_records_are_named(tiny, change, flags, message):
    write_records(path := tiny.folder / "records.bin", random_records([2, 6, 9]))
    path.write_bytes(change(path.read_bytes()))
    assert message in tiny(f"-i records.bin -x 1 {flags}", status=1).stderr
