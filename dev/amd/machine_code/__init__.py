"""Runs the AMD binaries' own machine code, with no card: see docs/contributing/machine-code.md."""
