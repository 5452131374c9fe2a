"""What is done with a model or a run: sampling, scoring, planning, inspecting and plotting."""
