"""One pass over a log, which keeps the first few sightings of each phrase and nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import BinaryIO, cast

import re2

from llmhip._explain.phrases import fields, keyword, pattern, squeeze
from llmhip._explain.reading import MARGIN, Window, windows

_MOST_SIGHTINGS = 32  # of one phrase, each with other values in its fields
_MOST_MATCHES = 128  # of one phrase in one window
_QUOTED_BEFORE, _QUOTED_AFTER = 120, 240


@dataclass(frozen=True)
class Sighting:
    position: int
    quote: str
    fields: dict[str, str]
    onwards: str  # the log from the match on, for the rest of its message


Seen = Mapping[str, list[Sighting]]  # by the name of a rule or clue


class Scan:
    def __init__(self, stream: BinaryIO, phrases: Iterable[str]) -> None:
        self._sightings: dict[str, list[Sighting]] = defaultdict(list)
        sought = tuple(dict.fromkeys(phrases))
        keywords = _keyword_set(sought)
        for window in windows(stream):
            # RE2's stubs have this return a bool.
            for index in cast("list[int] | None", keywords.Match(squeeze(window.text))) or ():
                self._record(sought[index], window)

    def sightings(self, phrases: Iterable[str]) -> list[Sighting]:
        """In the log's order."""
        found = (sighting for phrase in phrases for sighting in self._sightings[phrase])
        return sorted(found, key=lambda sighting: sighting.position)

    def _record(self, phrase: str, window: Window) -> None:
        known = self._sightings[phrase]
        most = _MOST_SIGHTINGS if pattern(phrase).groups else 1
        matches = islice(_matches(phrase, window), _MOST_MATCHES)
        while len(known) < most and (match := next(matches, None)):
            values = fields(match)
            if all(values != sighting.fields for sighting in known):
                start, end = match.span()
                quote = _quote(window.text, start, end)
                known.append(Sighting(window.offset + start, quote, values, window.text[start:][:MARGIN]))


@cache
def _keyword_set(phrases: tuple[str, ...]) -> re2.Set:
    """Trying each phrase on each window would take minutes. Their keywords can be sought all at once."""
    options = re2.Options()
    options.max_mem = 64 << 20
    keywords = re2.Set.SearchSet(options)
    for phrase in phrases:
        keywords.Add(re2.escape(keyword(phrase)))
    keywords.Compile()
    return keywords


def _matches(phrase: str, window: Window) -> Iterator["re2._Match[str]"]:
    for match in pattern(phrase).finditer(window.text, window.start):
        if match.start() >= window.end:
            return
        yield match


def _quote(text: str, start: int, end: int) -> str:
    """The match and the rest of its line, on one line of bounded length."""
    before = text[max(0, start - _QUOTED_BEFORE) : start].rpartition("\n")[2]
    match = text[start:end][:MARGIN].rstrip()
    after = text[start + len(match) :][:_QUOTED_AFTER].partition("\n")[0]
    return " ".join((before + match + after).split())
