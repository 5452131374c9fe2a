"""Times sentence-transformers' encode(), which sorts the texts by length, on each line of a file."""

import argparse
from pathlib import Path

from sentence_transformers import SentenceTransformer

from dev.bench.peers.common import dtype_of, emit, end, milliseconds, start


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.encoding", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--texts", type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    options = start(parser)

    model = SentenceTransformer(
        options.model, device=str(options.device), model_kwargs={"dtype": dtype_of(options)}
    )
    texts = options.texts.read_text("utf-8").splitlines()
    model.encode(texts[: options.batch_size])
    before = milliseconds(options.device)
    model.encode(texts, batch_size=options.batch_size)
    emit("sample", ms=milliseconds(options.device) - before)
    end(options.device)


if __name__ == "__main__":
    main()
