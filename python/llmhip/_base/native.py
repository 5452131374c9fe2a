"""Where the trainer's sources are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL, _IN_CHECKOUT = _PACKAGE / "_native", _PACKAGE.parents[1]
NATIVE = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT
