"""One pass over a log, which keeps the first and last sighting of each sort, and nothing else."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO

import re2

from llmhip._diagnose.explain.phrases import fields, pattern, sieve_for
from llmhip._diagnose.explain.reading import MARGIN, Window, windows
from llmhip._diagnose.explain.tracebacks import innermost_package

_FIRST_WINDOWS, _LAST_WINDOWS = 8, 4
_MOST_SORTS = 32  # of sightings of one phrase, which differ in their fields or their kind of line
_MOST_MATCHES = 128  # of one phrase in one window
_QUOTED_BEFORE, _QUOTED_AFTER = 120, 240

# RCCL and NCCL report fatal errors as WARN.
_MILD_LEVEL = re.compile(
    r"(?<!NCCL )\bWARN\b|\b(?:WARNING|INFO|DEBUG)\b|[Ww]arning(?:\]?:| \[)"
    r"|^\s*\[?[WI]\d{4} |(?:^|:) [WI] |\[W:"
)
_HANDLED = re.compile(
    r"(?i)fall(?:ing|s)? back|proceeding without|error caught was|skipping|ignoring(?! return)"
)
# Tracebacks and compilers echo source lines, whose words tell of errors that need not have happened.
_CODE = re.compile(
    rb"""\s+\d+\ \|\  # a compiler's margin
      | \s*(?:[->]*\ ?\d+\ +)?(?:raise\ |except\ |assert\ |return\ |printf?\(|warnings\.warn\(|//\ )
      | \s*frame\ \#\d  # a C++ backtrace
      | (?!.*:\d+:).*\)(?:;|\ ?\{)[\ \\]*$  # a C statement
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Sighting:
    position: int
    end: int
    line: int  # where its line starts
    warned: bool  # the line is only a warning, or says that the program carries on
    is_code: bool
    quote: str
    fields: dict[str, str]
    package: str  # that the traceback before it ends in, if any
    onwards: bytes  # the log from the match on, for the rest of its message

    def overlaps(self, other: "Sighting") -> bool:
        return self.position < other.end and other.position < self.end

    def shares_line(self, other: "Sighting") -> bool:
        return self.quote == other.quote or (self.line < other.end and other.line < self.end)


Seen = Mapping[str, list[Sighting]]  # by the name of a rule or clue


class Scan:
    """Each phrase is tried only in the first and last few windows that hold its keywords.

    So beyond the search for keywords, the work has a bound that does not depend on the log.
    """

    def __init__(self, stream: BinaryIO, phrases: Iterable[str]) -> None:
        self._ends: dict[str, dict[Hashable, list[Sighting]]] = defaultdict(dict)
        sieve = sieve_for(tuple(dict.fromkeys(phrases)))
        tries: Counter[str] = Counter()
        latest: dict[str, deque[Window]] = defaultdict(lambda: deque(maxlen=_LAST_WINDOWS))
        for window in windows(stream):
            for phrase in sieve.phrases(window.text):
                if tries[phrase] < _FIRST_WINDOWS:
                    tries[phrase] += 1
                    self._record(phrase, window)
                else:
                    latest[phrase].append(window)
        for phrase, kept in latest.items():
            for window in kept:
                self._record(phrase, window)

    def sightings(self, phrases: Iterable[str]) -> list[Sighting]:
        """In the log's order."""
        found = (sighting for phrase in phrases for ends in self._ends[phrase].values() for sighting in ends)
        return sorted(found, key=lambda sighting: sighting.position)

    def _record(self, phrase: str, window: Window) -> None:
        known = self._ends[phrase]
        for match in islice(_matches(phrase, window), _MOST_MATCHES):
            sighting = _sighting(match, window)
            sort = (sighting.warned, sighting.is_code, *sighting.fields.values())
            if sort in known:
                known[sort][1:] = [sighting]
            elif len(known) < _MOST_SORTS:
                known[sort] = [sighting]


def _sighting(match: "re2._Match[bytes]", window: Window) -> Sighting:
    text, (start, end) = window.text, match.span()
    before = text[max(0, start - MARGIN // 2) : start].rpartition(b"\n")[2]
    line = before + text[start : start + MARGIN].partition(b"\n")[0]
    quote = _quote(text, start, end)
    warned = bool(_MILD_LEVEL.search(before.decode(errors="ignore")) or _HANDLED.search(quote))
    position = window.offset + start
    length = len(text[start:end].rstrip())
    return Sighting(
        position,
        position + length,
        position - len(before),
        warned,
        len(line) < MARGIN // 2 and bool(_CODE.match(line)),
        quote,
        fields(match),
        innermost_package(text[max(0, start - MARGIN) : start]),
        text[start : start + MARGIN],
    )


def _matches(phrase: str, window: Window) -> Iterator["re2._Match[bytes]"]:
    for match in pattern(phrase).finditer(window.text, window.start):
        if match.start() >= window.end:
            return
        yield match


def _quote(text: bytes, start: int, end: int) -> str:
    """The match and the rest of its line, on one line of bounded length."""
    before = text[max(0, start - _QUOTED_BEFORE) : start].rpartition(b"\n")[2]
    match = text[start:end][:MARGIN].rstrip()
    after = text[start + len(match) :][:_QUOTED_AFTER].partition(b"\n")[0]
    return " ".join((before + match + after).decode(errors="ignore").split())
