"""The patterns that rules are written in: a message's own words, with gaps, choices and fields."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import cast

import re2

# Terminals wrap lines in the middle of words, and editors change quotes and spaces.
# So all of this may stand between any two characters of a phrase, and none of it has to.
_FILLER = b" \t\n\"'`>\\" + bytes(range(128, 256))
_FILLER_PATTERN = r"""[ \t\n"'`>\\[:^ascii:]]*"""

_SHORTEST_KEYWORD = 4

_TARGET = r"g\n?f\n?x\n?(?:1\n?[0-3]|[6-9])\n?\d\n?[0-9a-f]"
_SIZE = r"\d[\d.\n]{0,12}\s*(?:[KMGT]\n?i?\n?B|bytes)"
_CARD = (
    r"\b(?:(?:RX|Radeon(?:\sPro)?)\s?W?\d{3,4}(?:[MS]\b)?|W[67]\d00\b|R9700|MI\s?\d{2,3}|Radeon\sVII"
    r"|[5-9]\d[05]0\s?(?:XT|GRE))"
)
_HARDWARE = (
    r"\b(?:(?:ROCm|HIP|AMD|Radeon|NVIDIA|CUDA|GPUs?|Ampere|Hopper)\b|[RC]DNA|Navi\s?\d|gfx\d|MI\d\d|sm_?\d\d"
    r"|compute capability|(?:this|current|your) (?:device|arch|platform|hardware))"
)

# A field's value may end up in a command, so each admits only characters that a shell leaves alone.
_SPECIAL = {
    "^": r"(?m:^)",
    "$": r"(?m:$)",
    "*": r"(?s:.{0,160}?)",
    "{line}": r"[^\n]{0,80}?",
    "{word}": r"[\w.+-]*(?:\n[\w.+-]*)??",
    "{digits}": r"\d[\d.]*",
    "{failure}": r"(?:(?:error|exception|fatal|assert\w*)\b|what\(\))[^\n]{0,200}?",
    "{exception}": r"(?-i:\b[A-Z]\w{1,40}Error)",
    "{code}": r"(?:[:=(\s]|code|_t)*",
    "{end}": r"(?m:[,:)]|\s(?:at\b|\()|\.?$)",
    "{hardware}": _HARDWARE,
    "{place}": r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|hip|inc|inl)(?::\d+(?::\d+)?|\(\d+(?:,\d+)?\)):",
    "{name}": r"(?P<name>\w(?:[\w.+/-]{0,100}[\w+])?)",
    "{symbol}": r"(?:symbol ['`]|\w+ __cdecl )?(?P<name>\w(?:[\w:]{0,100}\w)?)",
    "{library}": r"\b(?P<library>lib[\w.+-]{1,60}?\.so(?:\.\d+){0,4})",
    "{flag}": r"(?P<flag>-[\w.+=-]{1,60})",
    "{number}": r"(?P<number>\d{1,12})",
    "{limit}": r"(?P<limit>\d{1,12})",
    "{package}": r"(?P<package>\w{1,40})",
    "{model}": r"(?P<model>(?:\w[\w.-]*|\.{0,2})(?:/[\w.-]*\w)+|gpt2\b)",
    "{path}": r"(?P<path>[\w./][\w./-]*\.ya?ml)",
    "{version}": r"(?P<version>\d{1,2}\.\d{1,2}\.\d{1,2})",
    "{size}": f"(?P<size>{_SIZE})",
    "{target}": f"(?P<target>{_TARGET})",
    "{targets}": f"(?P<targets>{_TARGET}(?:(?::[a-z]+[+-])*[;, ]*{_TARGET}){{0,40}})",
    "{card}": f"(?P<card>{_CARD})",
}
_SPECIALS = re.compile(r"([*^$]|\{\w+\})")
_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")


def spell_out(phrase: str) -> list[str]:
    """Every phrase that one with {a|b} choices stands for."""
    parts = [part.split("|") if i % 2 else [part] for i, part in enumerate(_CHOICE.split(phrase))]
    return ["".join(choice) for choice in itertools.product(*parts)]


def squeeze(text: bytes) -> bytes:
    """Without case and filler."""
    return text.lower().translate(None, _FILLER)


def keywords(phrase: str) -> list[bytes]:
    """What a squeezed text must hold for the phrase to be in it, longest first."""
    longest, *others = sorted(
        (squeeze(part.encode()) for part in _SPECIALS.split(phrase)[::2]), key=len, reverse=True
    )
    return [longest, *(word for word in others if len(word) >= _SHORTEST_KEYWORD)]


class Sieve:
    """Trying each phrase on each text would take minutes. Their keywords can be sought all at once."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._set = re2.Set.SearchSet(_options(64 << 20))
        index = cache(lambda word: self._set.Add(re2.escape(word)))
        self._by_longest: dict[int, list[tuple[str, set[int]]]] = defaultdict(list)
        for phrase in phrases:
            longest, *others = map(index, keywords(phrase))
            self._by_longest[longest].append((phrase, set(others)))
        self._set.Compile()

    def phrases(self, text: bytes) -> list[str]:
        """Those that may be in the text."""
        # RE2's stubs have this return a bool.
        found = set(cast("list[int] | None", self._set.Match(squeeze(text))) or ())
        return [phrase for word in found for phrase, others in self._by_longest[word] if others <= found]


sieve_for = cache(Sieve)


@cache
def pattern(phrase: str) -> "re2._Regexp[bytes]":
    """RE2 takes linear time, whatever is in the log."""
    atoms: list[str] = []
    for i, part in enumerate(_SPECIALS.split(phrase)):
        atoms += [_SPECIAL[part]] if i % 2 else map(re2.escape, squeeze(part.encode()).decode())
    return re2.compile(f"(?i){_FILLER_PATTERN.join(atoms)}".encode(), _options(2 << 20))


def fields(match: "re2._Match[bytes]") -> dict[str, str]:
    return {
        name.decode(): value.decode().replace("\n", "") for name, value in match.groupdict().items() if value
    }


def _options(memory: int) -> re2.Options:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # type: ignore[attr-defined]  # the stubs lack it
    options.max_mem = memory
    options.log_errors = False  # of falling back to a slower matcher, when that memory is full
    return options
