"""The bytes of our files, and of llm.c's."""
