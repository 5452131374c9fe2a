"""Runs the AMD binaries' own machine code, with no card: see docs/machine-code.md."""
