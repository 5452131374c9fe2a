"""Models and tokenizers, in other programs' forms and in ours."""
