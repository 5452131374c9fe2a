"""`llmhip doctor` and `llmhip explain`."""
