"""The `llmhip` command. Each subcommand imports its work when it runs, which keeps --help quick."""

from llmhip._cli import device, diagnose, inspect, models, parity, plan, plot, prepare, train, use
from llmhip._cli.group import main

__all__ = [
    "device",
    "diagnose",
    "inspect",
    "main",
    "models",
    "parity",
    "plan",
    "plot",
    "prepare",
    "train",
    "use",
]
