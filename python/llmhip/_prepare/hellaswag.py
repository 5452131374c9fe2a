"""The HellaSwag data set (Zellers et al., 2019), as examples for the trainer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmhip._base.decoding import has_surrogate
from llmhip._base.errors import UserError
from llmhip._base.hub import fetch_dataset_file
from llmhip._formats.eval_file import ENDINGS, Example
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.encoder import Encoder

_LABELS = [*range(ENDINGS), *map(str, range(ENDINGS))]  # numbers in the authors' files, strings on the hub


def download_hellaswag() -> Path:
    """The validation split, as the test split has no labels."""
    return fetch_dataset_file("Rowan/hellaswag", "data/validation-00000-of-00001.parquet")


def read_hellaswag(path: Path, tokenizer: Tokenizer) -> list[Example]:
    """From JSON Lines or Parquet, tokenized as llm.c does: no end-of-text, and a space before each ending."""
    encoder = Encoder(tokenizer, "text")

    def encode(text: str) -> list[int]:
        return list(encoder.encode(text).tolist())

    examples = []
    for place, row in _parquet_rows(path) if path.suffix.lower() == ".parquet" else _json_lines(path):
        match row:
            case {"ctx": str(context), "endings": list(endings)} if (
                context and len(endings) == ENDINGS and all(isinstance(ending, str) for ending in endings)
            ):
                label = row.get("label")
            case _:
                raise UserError(
                    f"{path}: {place} lacks a text `ctx` or {ENDINGS} texts in `endings`. "
                    "Give a file in HellaSwag's form."
                )
        if label not in _LABELS:
            raise UserError(
                f"{path}: {place} has no `label` from 0 to {ENDINGS - 1}. "
                "Give the validation split: the test split has no labels."
            )
        if any(map(has_surrogate, (context, *endings))):
            raise UserError(
                rf"{path}: {place} holds an unpaired surrogate, like a lone \ud83d. Repair or remove it."
            )
        choices = [encode(" " + ending) for ending in endings]
        examples.append(Example(encoder.encode_prompt(context), choices, int(label)))
    if not examples:
        raise UserError(f"{path}: holds no examples. Give a file in HellaSwag's form.")
    return examples


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield f"line {number}", json.loads(text)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}: line {number} is not JSON in UTF-8 ({getattr(error, 'msg', error)}). "
                    "Give one example a line, or a .parquet file."
                ) from error


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            rows = pyarrow.parquet.ParquetFile(file).read().to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{path}: is not a whole Parquet file. Copy it again.") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
