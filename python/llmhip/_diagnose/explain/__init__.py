"""`llmhip explain`: from a log to its root cause. rules/README.md says how to add a rule."""

from llmhip._diagnose.explain.diagnosis import explain

__all__ = ["explain"]
