"""The trainer against PyTorch."""
