"""The chat templates that --chat-template can give a model. None adds a token to its vocabulary."""

from dataclasses import replace
from pathlib import Path

from llmhip._chat.template import has_template
from llmhip._chat.turn_ends import with_learnable_ends
from llmhip._formats.model_file import read_model
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.hf_tokenizer import with_files
from llmhip._tokenizers.tokenizer_files import TEMPLATE, TokenizerFiles

_TURNS = r"""{%- for message in messages %}
    {%- if message['tool_calls'] %}{{ raise_exception('it has no form for a tool call') }}{% endif %}
    {{- OPENING + message['role'] + CLOSING + message['content'] + END + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ OPENING + 'assistant' + CLOSING }}{% endif %}
"""
_START, _END = "<|im_start|>", "<|im_end|>"


def to_train_on(tokenizer: Tokenizer, name: str | None, frozen: Path | None) -> tuple[Tokenizer, list[str]]:
    """With the template that chats are written in, and notes. `frozen` is the model's file, under LoRA."""
    tokenizer, notes = _with_template(tokenizer, name) if name and name != "none" else (tokenizer, [])
    if frozen:
        tokenizer, replaced = with_learnable_ends(tokenizer, read_model(frozen))
        notes += replaced
    return tokenizer, notes


def _with_template(tokenizer: Tokenizer, name: str) -> tuple[Tokenizer, list[str]]:
    """With a note on each thing that is not as was asked. `name` is tokenizer, chatml or zephyr."""
    notes = []
    if name == "tokenizer" and not has_template(tokenizer):
        name, notes = "chatml", ["The model has no chat template, so it gets ChatML, which exports keep."]
    if name != "tokenizer":
        tokenizer = with_files(tokenizer)
        read = TokenizerFiles(tokenizer.files)
        id_of = read.backend.token_to_id
        opening, closing, end = (
            ("<|", "|>\n", "eos_token") if name == "zephyr" else (_START, "\n", repr(_END))
        )
        if id_of(token := f"{opening}user{closing}".strip() if name == "zephyr" else _START) is None:
            notes.append(f"The model has no token {token}, so the template's special tokens are plain text.")
        if name == "chatml" and id_of(_END) is None:  # a reply must end in a token at which sampling stops
            end = "eos_token"
            notes.append(f"{_END} is replaced by the model's own end-of-text token.")
        source = (
            _TURNS.replace("OPENING", repr(opening)).replace("CLOSING", repr(closing)).replace("END", end)
        )
        if read.opening:  # such as <bos>, which a chat gets only from its template
            start = repr(read.opening_text) if read.added_opening else "bos_token"
            source = f"{{{{- {start} }}}}\n{source}"
        files = {file: content for file, content in tokenizer.files.items() if not file.endswith(".jinja")}
        tokenizer = replace(tokenizer, files=files | {TEMPLATE: source.encode()})
    return tokenizer, notes
