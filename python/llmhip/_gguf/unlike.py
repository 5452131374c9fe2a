"""Why a tokenizer cannot be written to a GGUF file."""


class Unlike(Exception):
    """Says what llama.cpp has no way to follow."""
