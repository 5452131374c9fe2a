"""A pair's score: a number, as people and spreadsheets write one, or the name of a class."""

import re
from typing import Any

import numpy as np

from llmhip._base.errors import UserError
from llmhip._records.cells import ClassId, as_word, is_blank

_GROUPING = r"[,.' \u00a0\u202f\u2019]"
_NUMBER = re.compile(
    rf"(?P<whole>[-+]?(\d*|[1-9]\d{{0,2}}(?P<group>{_GROUPING})\d{{3}}((?P=group)\d{{3}})*))"
    r"((?!(?P=group))(?P<mark>[.,])(?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)?\s*(?P<percent>%)?",
    re.IGNORECASE,
)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ALIKE = ("entailment", "entails", "duplicate", "equivalent", "paraphrase", "similar", "relevant", "match")
_CLASSES = {
    **dict.fromkeys(["true", "yes", *_ALIKE], 1.0),
    "neutral": 0.5,
    **dict.fromkeys(["false", "no", "contradiction", "dissimilar", "irrelevant", "mismatch"], 0.0),
    **{f"{prefix}_{name}": 0.0 for prefix in ("not", "non", "no") for name in _ALIKE},
}
_INFERENCE_IDS = {-1.0, 0.0, 1.0, 2.0}  # unlabelled, entailment, neutral and contradiction
_LARGEST = float(np.finfo(np.float32).max)


def is_unlabelled(column: str, cell: Any) -> bool:
    """As inference data marks a pair on which its annotators did not agree."""
    return not cell.name if isinstance(cell, ClassId) else cell == "-" and _is_label(column)


def _is_label(column: str) -> bool:
    return as_word(column).endswith("label")


class Scores:
    """Reads those of one file. Only the others can tell whether its 1,250 is over a thousand."""

    def __init__(self) -> None:
        self._decimal_marks: set[str] = set()
        self._doubts: dict[str, str] = {}  # the first for each mark
        self._labels: dict[float, str] = {}  # the first few numbers in a 'label', each with its first place

    def read(self, where: str, column: str, cell: str) -> float:
        if (word := as_word(cell)) in _CLASSES:
            return _CLASSES[word]
        if isinstance(cell, ClassId) and not _NUMBER.fullmatch(word):
            raise UserError(
                f"{where} has the class {cell.name[:40]!r} in {column!r}, which does not say how alike two "
                "texts are. Give the pairs a score, higher for more alike, or choose another --score-column."
            )
        score = self._number(where, column, cell.name if isinstance(cell, ClassId) else cell)
        if _is_label(column) and len(self._labels) <= len(_INFERENCE_IDS):
            self._labels.setdefault(score, f"{where} has {score:g} in {column!r}")
        return score

    def _number(self, where: str, column: str, cell: str) -> float:
        text = cell.strip().replace("\u2212", "-")
        if not text:
            raise UserError(f"{where} has no score in {column!r}. Give it one, or remove the pair.")
        found = _NUMBER.fullmatch(text)
        whole = re.sub(_GROUPING, "", found["whole"]) if found else ""
        if not found or not (whole.strip("+-") or found["fraction"]):
            raise UserError(
                f"{where} has {cell[:40]!r} in {column!r}, which is not a number. "
                "Correct it, or choose another --score-column."
            )
        if _MAY_BE_THOUSANDS.fullmatch(text):
            self._doubts.setdefault(found["mark"], f"{where} has {cell!r} in {column!r}")
        elif found["mark"]:
            self._decimal_marks.add(found["mark"])
        score = float(f"{whole}.{found['fraction'] or 0}{found['exponent'] or ''}")
        if abs(score) > _LARGEST:
            raise UserError(f"{where} has {cell[:40]!r} in {column!r}, which is too large. Scale the scores.")
        return score / 100 if found["percent"] else score

    def require_no_doubt(self) -> None:
        """Call it at the end of the file."""
        for mark, doubt in self._doubts.items():
            if (self._decimal_marks or {"."}) != {mark}:
                raise UserError(
                    f"{doubt}, whose {mark!r} may mark decimals or thousands. "
                    "Write the scores with a decimal point, and nothing between thousands."
                )
        if {0, 2} <= self._labels.keys() <= _INFERENCE_IDS:
            raise UserError(
                f"{self._labels[2]}. In NLI data that means a contradiction, which would be learned as "
                "the most alike. Write entailment, neutral and contradiction, or name the column 'score' "
                "if higher does mean more alike."
            )


class Matches:
    """For --task pair, tells which pairs of one file their label calls a mismatch."""

    def __init__(self) -> None:
        self._zero = self._other = ""  # the first of each

    def is_mismatch(self, where: str, column: str, cell: Any) -> bool:
        word = "" if is_blank(cell) else as_word(cell)
        if word in _CLASSES:
            return _CLASSES[word] < 1
        if re.fullmatch(r"(0|-1)([.,]0*)?", word):
            self._zero = self._zero or f"{where} has {word} in {column!r}"
            return True
        if word and not re.fullmatch(r"1([.,]0*)?", word):
            self._other = self._other or word[:40]
        return False

    def require_no_doubt(self) -> None:
        """Call it at the end of the file."""
        if self._zero and self._other:
            raise UserError(
                f"{self._zero}, which also holds {self._other}, so not every pair seems to match. "
                "Give --task pair-score, keep only the matches, or rename the column if it is not a score."
            )
