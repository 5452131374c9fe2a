"""Records what a release stores, and what it makes of that, for tests/commands/test_released.py.

git worktree add ../release COMMIT && make -C ../release train_gpt2
python tests/commands/released/record.py ../release tests/commands/released/COMMIT.tar.xz
"""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import safetensors.numpy
import tokenizers
import torch
import transformers

TINY = "layers=1,channels=8,heads=1,vocab=257,context=16"
RECIPE = "-x 20 -n 10 -nk 0 -l 0.02"
SHARDS = "-i shards/train_*.bin -j shards/val_*.bin -b 2 -t 16 -q 0.1 -m 2 -s 0 --keep-best -y 1"
# Each starts a run, and the same words resume it.
COMMANDS = {
    "bytes": f"llmhip train text.txt --init {TINY} {RECIPE} -o bytes",
    "piped": f"llmhip train - --init {TINY} {RECIPE} -o piped",
    "tuned": f"llmhip train text.txt --init start {RECIPE} --optimizer muon -o tuned",
    "ranks": f"llmhip train text.txt --init {TINY} {RECIPE} --gpus 2 --device cpu -z 1 -o ranks",
    "direct": f"trainer -e {TINY} {SHARDS} {RECIPE} -o direct",
}
MPI = {
    f"OMPI_{name}": "1"
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe")
}


def run(command, folder, python, trainer):
    program, *words = command.split()
    with (folder / "text.txt").open() as text:
        return subprocess.check_output(
            [*([trainer] if program == "trainer" else [sys.executable, "-m", "llmhip"]), *words],
            cwd=folder,
            env=os.environ | MPI | {"PYTHONPATH": str(python), "LLMHIP_TRAINER": str(trainer)},
            stdin=text,
            text=True,
        )


def observe(name, run_here, folder):
    """What a stored run samples and exports as it lies, and its losses when it goes on."""
    text = run_here(f"llmhip sample {name} --prompt The --tokens 12 --temperature 0")
    run_here(f"llmhip convert {name} export-{name}")
    export = folder / f"export-{name}"
    events = list(map(json.loads, run_here(f"{COMMANDS[name]} --json").splitlines()))
    tensors = safetensors.numpy.load_file(export / "model.safetensors")
    return {
        "text": text,
        "weights": hashlib.sha256(safetensors.numpy.save(tensors, {"format": "pt"})).hexdigest(),
        "ids": transformers.AutoTokenizer.from_pretrained(export).encode("The Software<pad><|endoftext|>"),
        "losses": {f"{e['event']} {e['step']}": e["loss"] for e in events if e["event"] in ("step", "val")},
    }


def save_start(folder):
    own = tokenizers.ByteLevelBPETokenizer()
    own.train([str(folder / "text.txt")], 300, show_progress=False, special_tokens=["<|endoftext|>", "<pad>"])
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "start")
    own.save(str(folder / "start/tokenizer.json"))


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(release, archive):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz") as stored:
        folder = Path(scratch)

        def run_here(command):
            return run(command, folder, release / "python", release / "train_gpt2")

        (folder / "text.txt").write_bytes((release / "LICENSE").read_bytes() * 2 + b"<|endoftext|>")
        save_start(folder)
        run_here("llmhip prepare text.txt --tokenizer bytes -o shards")
        for command in COMMANDS.values():
            run_here(command)
        run_here(f"llmhip train text.txt --init {TINY} -x 0 -o untrained")
        for path in folder.glob("*/*_00000020*"):  # as if each had been killed before its last checkpoint
            path.unlink()
        for path in sorted(folder.iterdir()):
            stored.add(path, path.name, filter=without_owner)
        seen = {name: observe(name, run_here, folder) for name in COMMANDS}
        (folder / "expected.json").write_text(json.dumps(seen))
        stored.add(folder / "expected.json", "expected.json", filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
