"""The Python side of llmhip. Its public interface is the `llmhip` command."""
