"""The trainer's messages say -x and -e, but a user of the llmhip command knows --steps and --init."""

import re

# A test holds these to the table of settings. That table needs click, which `make gpu-check` does without.
LONG_FLAGS = {
    "-x": "--steps", "-b": "--batch-size", "-t": "--seq-len", "-d": "--tokens-per-step",
    "-l": "--learning-rate", "-k": "--schedule", "-u": "--warmup", "-c": "--weight-decay",
    "-v": "--val-every", "-n": "--checkpoint-every", "-m": "--val-batches", "-a": "--overfit",
    "-q": "--final-lr-fraction", "-sl": "--skip-loss", "-sg": "--skip-norm", "-nk": "--keep-checkpoints",
    "-nm": "--keep-every", "-s": "--sample-every", "-g": "--sample-length", "-r": "--recompute",
    "-lg": "--gpu-status-every", "-z": "--zero-stage", "-w": "--master-weights", "-f": "--tf32",
    "-ge": "--gelu-fusion", "-e": "--init",
}  # fmt: skip
_REWORDED = LONG_FLAGS | {"--self-test": "`llmhip self-test`"}
# Its first two choices take in the commands of other programs, whose flags must stay as they are.
_FLAG_IN_TEXT = re.compile(r'"[^"\n]*"|mpirun -n|(?<![^\s(])(?:-[a-z]{1,2}|--self-test)(?=[.,:;)]?(?:\s|$))')


def with_long_flags(message: str) -> str:
    return _FLAG_IN_TEXT.sub(lambda found: _REWORDED.get(found[0], found[0]), message)
