"""A pair's score, as people and spreadsheets write numbers."""

import re

import numpy as np

from llmhip._base.errors import UserError

_GROUPING = r"[,.' \u00a0\u202f\u2019]"
_NUMBER = re.compile(
    rf"(?P<whole>[-+]?(\d*|[1-9]\d{{0,2}}(?P<group>{_GROUPING})\d{{3}}((?P=group)\d{{3}})*))"
    r"((?!(?P=group))(?P<mark>[.,])(?P<fraction>\d*))?(?P<exponent>e[-+]?\d+)?\s*(?P<percent>%)?",
    re.IGNORECASE,
)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


class Scores:
    """Reads those of one file. Only the others can tell whether its 1,250 is over a thousand."""

    def __init__(self) -> None:
        self._decimal_marks: set[str] = set()
        self._doubts: dict[str, str] = {}  # the first for each mark

    def read(self, where: str, column: str, cell: str) -> float:
        text = cell.strip().replace("\u2212", "-")
        if text.casefold() in _TRUTHS:
            return _TRUTHS[text.casefold()]
        if not text:
            raise UserError(f"{where} has no score in {column!r}. Give it one, or remove the pair.")
        found = _NUMBER.fullmatch(text)
        whole = re.sub(_GROUPING, "", found["whole"]) if found else ""
        if not found or not (whole.strip("+-") or found["fraction"]):
            raise UserError(
                f"{where} has {cell[:40]!r} in {column!r}, which is no number. "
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
