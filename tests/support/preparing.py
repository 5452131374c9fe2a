"""Runs `llmhip prepare` in the current folder, and reads what it wrote."""

from pathlib import Path

from tests.support.helpers import llmhip, shard_tokens


def prepare(*arguments, tokenizer="bytes", status=0):
    """With no validation unless the arguments ask for some, so that the documents keep their order."""
    whole = [] if any(str(word).startswith("--val-") for word in arguments) else ["--val-fraction", 0]
    return llmhip("prepare", *arguments, *whole, "-o", "out", "--tokenizer", tokenizer, status=status)


def split(name):
    return [token for path in sorted(Path("out").glob(f"{name}_*.bin")) for token in shard_tokens(path)]


def documents(name="train"):
    """Decodes shards that were made with the bytes tokenizer."""
    before, *texts = "".join(map(chr, split(name))).split(chr(256))
    assert not before
    return [text.encode("latin-1").decode() for text in texts]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
