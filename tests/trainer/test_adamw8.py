"""--optimizer adamw8 in whole runs. The kernel has its own cases."""

import numpy as np
import pytest

from llmhip._formats.shards import write_shard


def moments(tiny, folder, step):
    """Both, from one rank's file."""
    count = (len(tiny.saved(folder, step)) - 1024) // 4
    path = tiny.folder / folder / f"state_{step:08}_00000.bin"
    return np.fromfile(path, np.float32, 2 * count, offset=1024).reshape(2, -1)


def test_it_follows_the_loss_curve_of_fp32_moments(tiny, test_data):
    """An untied embedding has rows that seldom get a gradient, where a second moment of 0 would blow up."""
    write_shard(
        tiny.folder / "text.bin", np.fromfile(test_data / "tinyshakespeare.txt", np.uint8).astype(np.uint16)
    )
    flags = "-e layers=2,channels=32,heads=2,vocab=257,tied=0 -i text.bin -b 4 -t 16 -x 200 -l 2e-3"
    exact, coarse = (
        np.reshape(tiny(f"{flags} --optimizer {name}").losses, (-1, 20)).mean(1)
        for name in ("adamw", "adamw8")
    )
    assert exact[-1] < 0.6 * exact[0]
    assert coarse == pytest.approx(exact, rel=0.01)


def test_a_checkpoint_has_the_moments_in_fp32(tiny):
    for name in ("adamw", "adamw8"):
        tiny(f"-x 3 -n 3 --optimizer {name} -o {name}")
    for coarse, exact in zip(moments(tiny, "adamw8", 3), moments(tiny, "adamw", 3), strict=True):
        assert 0 < np.linalg.norm(coarse - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("trainer", "flags", "ranks"),
    [("train_gpt2", "", 1), ("train_gpt2", "-z 1", 3), ("train_gpt2emu", "--offload 1", 1)],
)
def test_it_resumes_bit_for_bit(make, tiny, require_tool, trainer, flags, ranks):
    require_tool("mpirun")
    flags, how = (
        f"{flags} --optimizer adamw8 -x 6 -n 3 -c 0.1 -y 1",
        {"trainer": make(f"build/{trainer}"), "ranks": ranks},
    )
    whole = tiny(f"{flags} -o whole", **how).losses
    tiny(f"{flags} -o run --stop-at 3", **how)
    assert tiny(f"{flags} -o run", **how).losses == whole[3:]
    for name in ("model_00000006.bin", f"state_00000006_{ranks - 1:05}.bin"):
        assert (tiny.folder / "run" / name).read_bytes() == (tiny.folder / "whole" / name).read_bytes()


def test_offloading_changes_no_bit(make, tiny):
    flags, trainer = "--optimizer adamw8 -x 3", make("build/train_gpt2emu")
    assert tiny(f"{flags} --offload 1", trainer=trainer).losses == tiny(flags, trainer=trainer).losses


@pytest.mark.parametrize(("first", "then"), [("adamw", "adamw8"), ("adamw8", "adamw")])
def test_a_run_can_change_its_moments_width(tiny, require_tool, first, then):
    """Three ranks of plain AdamW cut their files in the middle of blocks."""
    require_tool("mpirun")
    flags = "-a 1 -x 8 -l 1e-2 -y 1"
    tiny(f"{flags} --optimizer {first} -o run --stop-at 4", ranks=3)
    tiny(f"{flags} --optimizer {first} -o same --stop-at 4", ranks=3)
    changed, same = tiny(f"{flags} --optimizer {then} -o run"), tiny(f"{flags} --optimizer {first} -o same")
    assert changed.losses == pytest.approx(same.losses, rel=2e-3)
    assert f"--optimizer was {first}, and is now {then}" in changed.notes
