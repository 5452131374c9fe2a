"""Decides which rules hold, and which of them is the root cause."""

from dataclasses import dataclass
from typing import BinaryIO, get_args

from llmhip._explain.gpus import gpu_facts
from llmhip._explain.job import memory_facts, workload_facts
from llmhip._explain.rulebook import Role, Rule, clues, rules
from llmhip._explain.scanning import Scan, Sighting
from llmhip._findings import Finding, Severity

_NOTHING = Finding(
    "nothing-matched",
    "note",
    "Nothing in this log matches a known failure.",
    "",
    "If the run did fail, include its standard error (2>&1) and set AMD_LOG_LEVEL=1. "
    "`llmhip doctor` checks the machine.",
)


@dataclass(frozen=True)
class Match:
    rule: Rule
    sighting: Sighting


class Knowledge:
    """What a log has shown: sightings by the name of their rule or clue, and the facts that follow.

    A fact is a text for rules to quote, and is empty if it is not so.
    """

    def __init__(self, stream: BinaryIO) -> None:
        sought = {rule.id: rule.text for rule in rules()} | clues()
        scan = Scan(stream, (phrase for phrases in sought.values() for phrase in phrases))
        self.seen = {name: scan.sightings(phrases) for name, phrases in sought.items()}
        self.facts = gpu_facts(self.seen) | memory_facts(self.seen) | workload_facts(self.seen)

    def allows(self, rule: Rule) -> bool:
        return all(any(map(self._holds, condition.split(" or "))) for condition in rule.when)

    def evidence(self, match: Match) -> str:
        names = [name for condition in match.rule.when for name in condition.split(" or ")]
        support = [self.seen[name][0].quote for name in names if self.seen.get(name)]
        return "\n".join(dict.fromkeys([match.sighting.quote, *support]))

    def _holds(self, name: str) -> bool:
        if name.startswith("not "):
            return not self._holds(name.removeprefix("not "))
        return bool(self.seen[name] if name in self.seen else self.facts[name])


def explain(stream: BinaryIO) -> list[Finding]:
    """The root cause, other errors, what followed from them, warnings, and harmless noise, in that order."""
    known = Knowledge(stream)
    matches = _matches(known)
    if not matches:
        return [_NOTHING]
    root, *others = matches
    findings = [_finding(known, root, root), *(_finding(known, match, root) for match in others)]
    return [_NOTHING, *findings] if root.rule.role == "note" else findings


def _matches(known: Knowledge) -> list[Match]:
    triggered = [rule for rule in rules() if known.seen[rule.id] and known.allows(rule)]
    found = [Match(_refined(known, r), known.seen[r.id][0]) for r in triggered if r.role != "unknown"]
    if not any(match.rule.role in ("cause", "symptom") for match in found):
        explained = {
            sighting.quote for r in triggered if r.role != "unknown" for sighting in known.seen[r.id]
        }
        for rule in triggered:
            found += [
                Match(_refined(known, rule), s) for s in known.seen[rule.id] if s.quote not in explained
            ][:1]
    found.sort(key=lambda match: (get_args(Role).index(match.rule.role), match.sighting.position))
    kept: list[Match] = []
    for match in found:  # each rule once, and each line once
        if not any(
            match.rule is other.rule or match.sighting.quote == other.sighting.quote for other in kept
        ):
            kept.append(match)
    return kept


def _refined(known: Knowledge, rule: Rule) -> Rule:
    return next((other for other in rules() if rule.id in other.refines and known.allows(other)), rule)


def _finding(known: Knowledge, match: Match, root: Match) -> Finding:
    rule = match.rule
    values = match.sighting.fields | known.facts
    cause, fix = (text.format_map(values).strip() for text in (rule.cause, rule.fix))
    if match is not root and rule.role in ("symptom", "aftermath"):
        cause = f"Follow-on error, most likely of {root.rule.id}. Fix that first."
        return Finding(rule.id, "warning", cause, match.sighting.quote, "")
    if match is not root and rule.role == "cause":
        cause = f"Also, unless it follows from {root.rule.id}: {cause}"
    if rule.role != "note" and rule.source.startswith("https://"):
        fix += f"\nSource: {rule.source}"
    return Finding(rule.id, _severity(rule.role), cause, known.evidence(match), fix)


def _severity(role: Role) -> Severity:
    if role == "note":
        return "note"
    return "warning" if role in ("warning", "unknown") else "error"
