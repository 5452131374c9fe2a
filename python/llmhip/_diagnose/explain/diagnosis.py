"""Decides which rules hold, and which of them is the root cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import BinaryIO, get_args

from llmhip._diagnose.explain.gpus import gpu_facts
from llmhip._diagnose.explain.job import memory_facts, workload_facts
from llmhip._diagnose.explain.offer import offer
from llmhip._diagnose.explain.rulebook import Role, Rule, clues, rules
from llmhip._diagnose.explain.scanning import Scan, Sighting
from llmhip._diagnose.findings import Finding, Severity

_NOTHING_FIX = (
    "If the run did fail, include its standard error (2>&1)<amd> and set AMD_LOG_LEVEL=1</amd>. "
    "`llmhip doctor` checks the machine."
)
_LOADING = ("building", "libraries", "general")  # kinds of failure that come before any work on the GPU
_WORKING = ("memory", "runtime", "collectives")
_EXPLAINING = ("cause", "symptom", "general")
_LAST_RESORTS = ("vague", "unknown")
_UNINFORMATIVE = ("unrecognised", "process-died")
# The order in which roles take lines, after the rest.
_CLAIMS = {"general": 1, "aftermath": 2, "vague": 3, "unknown": 4}


class Standing(IntEnum):
    """What became of the run after an error."""

    FATAL = 0
    WARNED = 1
    SURVIVED = 2


@dataclass(frozen=True)
class Match:
    rule: Rule
    sighting: Sighting
    standing: Standing
    alternatives: Sequence[Rule] = ()  # if the rule is a guess

    @property
    def rank(self) -> tuple[int, int, int]:
        role = self.rule.role
        if role in ("warning", "note") or self.is_aside:
            tier = 4
        elif self.standing is Standing.SURVIVED:
            tier = 3
        elif role in _EXPLAINING:  # even as a warning, a known cause says more than an unknown error
            tier = self.standing.value
        else:
            tier = 2
        return tier, get_args(Role).index("note" if self.is_aside else role), self.sighting.line

    @property
    def is_aside(self) -> bool:
        """Healthy runs warn of missing optional parts, in words that general rules match."""
        return self.rule.role == "general" and self.sighting.warned


class Knowledge:
    """What a log has shown: sightings by the name of their rule or clue, and the facts that follow.

    A fact is a text for rules to quote, and is empty if it is not so.
    """

    def __init__(self, stream: BinaryIO) -> None:
        sought = {rule.id: rule.text for rule in rules()} | clues()
        scan = Scan(stream, (phrase for phrases in sought.values() for phrase in phrases))
        self.seen = {name: scan.sightings(phrases) for name, phrases in sought.items()}
        for rule in rules():
            self.seen[rule.id] = [sighting for sighting in self.seen[rule.id] if not sighting.is_code]
        self.facts = gpu_facts(self.seen) | memory_facts(self.seen) | workload_facts(self.seen)
        self._went_on = max((sighting.position for sighting in self.seen["went-on"]), default=-1)
        work = [r.id for r in rules() if r.kind in _WORKING and r.role in _EXPLAINING]
        self._worked = max((s.position for name in work for s in self.seen[name]), default=-1)

    def standing(self, rule: Rule, sighting: Sighting) -> Standing:
        if rule.kind not in _WORKING and sighting.position < self._went_on:
            return Standing.SURVIVED
        if rule.kind in _LOADING and sighting.position < self._worked:
            return Standing.SURVIVED
        return Standing.WARNED if sighting.warned else Standing.FATAL

    def allows(self, rule: Rule) -> bool:
        return all(any(map(self._holds, condition.split(" or "))) for condition in rule.when)

    def evidence(self, match: Match) -> str:
        names = [name for condition in match.rule.when for name in condition.split(" or ")]
        support = [self.seen[name][0].quote for name in names if self.seen.get(name)]
        return "\n".join(dict.fromkeys([match.sighting.quote, *support]))

    def worded(self, text: str) -> str:
        """Without the parts that are marked as being for the other vendor."""
        ours, other = ("nvidia", "amd") if self.facts["on_nvidia"] else ("amd", "nvidia")
        return re.sub(f"(?s)<{other}>.*?</{other}>|</?{ours}>", "", text)

    def _holds(self, name: str) -> bool:
        if name.startswith("not "):
            return not self._holds(name.removeprefix("not "))
        return bool(self.seen[name] if name in self.seen else self.facts[name])


def explain(stream: BinaryIO) -> list[Finding]:
    """The root cause, other errors, what followed from them, warnings, noise, and a way round."""
    known = Knowledge(stream)
    matches = _matches(known)
    nothing = Finding(
        "nothing-matched",
        "note",
        "Nothing in this log matches a known failure.",
        "",
        known.worded(_NOTHING_FIX),
    )
    if not matches:
        return [nothing]
    root = matches[0]
    findings = [_finding(known, match, root) for match in matches]
    if root.rule.role == "note" or root.is_aside:
        return [nothing, *findings]
    way_round = offer(known.seen) if root.rule.role != "warning" else None
    return [*findings, way_round] if way_round else findings


def _matches(known: Knowledge) -> list[Match]:
    found = _promote_causes(_candidates(known))
    found.sort(key=lambda match: match.rank)
    kept: list[Match] = []
    for match in found:  # each rule once, and each line once
        if match.rule.role in _LAST_RESORTS and kept:
            continue
        if not any(
            match.rule.id == other.rule.id or match.sighting.quote == other.sighting.quote for other in kept
        ):
            kept.append(match)
    return kept


def _candidates(known: Knowledge) -> list[Match]:
    """Every sighting of a rule that holds. General rules get only the lines that no other rule has taken."""
    triggered = [rule for rule in rules() if known.seen[rule.id] and known.allows(rule)]
    noise = [s for rule in triggered if rule.role == "note" for s in known.seen[rule.id]]
    noise += known.seen["nvidia-probe"] + known.seen["amd-probe"] * bool(known.facts["on_nvidia"])
    found: list[Match] = []
    taken: list[Sighting] = []
    for rule in sorted(triggered, key=lambda rule: _CLAIMS.get(rule.role, 0)):
        sightings = known.seen[rule.id]
        if rule.role != "note":
            sightings = [s for s in sightings if not any(map(s.overlaps, noise))]
        if rule.role in ("general", *_LAST_RESORTS):
            sightings = [s for s in sightings if not any(map(s.shares_line, taken))]
        if rule.role in _LAST_RESORTS:
            sightings = [s for s in sightings if not s.warned]
        found += [_refined(known, rule, sighting) for sighting in sightings]
        taken += sightings
    return found


def _promote_causes(found: list[Match]) -> list[Match]:
    """An error that was not fatal is still the root, if the gravest one is its usual consequence."""
    gravest = min(found, key=lambda match: match.rank, default=None)
    if not gravest or gravest.rule.role != "symptom":
        return found
    kinds = {gravest.rule.kind, *gravest.rule.follows}
    return [
        replace(match, standing=Standing.FATAL)
        if match.rule.role == "cause" and match.rule.kind in kinds
        else match
        for match in found
    ]


def _refined(known: Knowledge, rule: Rule, sighting: Sighting) -> Match:
    """Circumstances may suggest a cause without ruling out the rest, so a guess keeps what it displaces."""
    subject = sighting.fields.get("name") or sighting.fields.get("library", "")
    fitting = (
        other
        for other in rules()
        if rule.id in other.refines and known.allows(other) and re.match(other.about, subject, re.IGNORECASE)
    )
    chain = []
    for candidate in (*fitting, rule):
        chain.append(candidate)
        if not candidate.guess:
            break
    best, *others = chain
    if best.guess and rule.role in ("symptom", "aftermath"):  # a stated cause elsewhere still comes first
        best = replace(best, role="symptom")
    alternatives = [other for other in others if other.id not in _UNINFORMATIVE]
    return Match(best, sighting, known.standing(rule, sighting), alternatives)


def _finding(known: Knowledge, match: Match, root: Match) -> Finding:
    rule = match.rule
    culprit = f" (probably {match.sighting.package})" if match.sighting.package else ""
    values = match.sighting.fields | known.facts | {"culprit": culprit}
    candidates = [rule, *match.alternatives] if match is root else [rule]
    cause = _either([known.worded(candidate.cause).format_map(values) for candidate in candidates])
    fix = _either([known.worded(candidate.fix).format_map(values) for candidate in candidates])
    if match.is_aside:
        return Finding(rule.id, "note", f"Only a warning: {cause}", match.sighting.quote, "")
    if match.standing > root.standing and rule.role in _EXPLAINING:
        return Finding(rule.id, "warning", f"The run went on after this: {cause}", match.sighting.quote, fix)
    if match is not root and rule.role in ("symptom", "aftermath"):
        cause = f"Follow-on error, most likely of {root.rule.id}. Fix that first."
        return Finding(rule.id, "warning", cause, match.sighting.quote, "")
    if match is not root and rule.role in ("cause", "general"):
        cause = f"Also, unless it follows from {root.rule.id}: {cause}"
    if rule.role != "note" and rule.source.startswith("https://"):
        fix += f"\nSource: {rule.source}"
    return Finding(rule.id, _severity(rule.role), cause, known.evidence(match), fix)


def _either(texts: list[str]) -> str:
    """Without the gaps that empty facts leave, or a line that an earlier text has."""
    numbered = [text if len(texts) == 1 else f"({i}) {text}" for i, text in enumerate(texts, 1)]
    lines = (" ".join(line.split()) for text in numbered for line in text.splitlines())
    return "\n".join(dict.fromkeys(lines))


def _severity(role: Role) -> Severity:
    if role == "note":
        return "note"
    return "warning" if role in ("warning", "unknown") else "error"
