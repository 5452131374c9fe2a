"""A model for llama.cpp and Ollama: a GGUF file, with a Modelfile beside it."""

import os
import re
from functools import partial
from itertools import chain, count
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.files import publish, staging
from llmhip._base.terminal import as_utf8, as_word
from llmhip._chat.special_tokens import reply_tokens
from llmhip._chat.template import EXCHANGE, ChatTemplate, Refused, template_of
from llmhip._chat.tokenizer import reply_ends
from llmhip._formats.model import Model
from llmhip._formats.tokenizer import Tokenizer
from llmhip._gguf.architectures import architecture_for
from llmhip._gguf.embedder import embedder_settings
from llmhip._gguf.file import write_gguf
from llmhip._gguf.model import in_a_form_that_runs, settings_for
from llmhip._gguf.modelfile import go_template_for, modelfile_text
from llmhip._gguf.tokenizer import Chats, vocabulary_for
from llmhip._gguf.weights import weights_for
from llmhip._tokenizers.embedders import Embedder, embedder_of, marked
from llmhip._tokenizers.hf_tokenizer import with_files

_OLLAMAS_TURN_END = "<turn|>"  # in the template that it has for an architecture with its own chats


def export_gguf(
    path: Path, model: Model, tokenizer: Tokenizer | None, precision: str, origin: str
) -> list[str]:
    """Returns lines for the user: what to know, and how to run it."""
    if not (name := as_utf8(path.name)).isprintable():
        raise UserError(f"{path}: has a character that a Modelfile cannot hold. Choose another name.")
    if tokenizer is None:
        raise UserError(
            f"{origin}: came with no tokenizer, and a GGUF file needs one. Put the model's own beside it."
        )
    if model.config.bidirectional and not embedder_of(tokenizer):  # it can be nothing else
        tokenizer = marked(with_files(tokenizer), Embedder())
    if (embedder := embedder_of(tokenizer)) and embedder.unsupported:
        raise UserError(
            f"{origin}: embeds with {embedder.unsupported}, which llmhip cannot write to a GGUF file. "
            "Use llama.cpp's own converter."
        )
    architecture = architecture_for(model, origin)
    model, lines = in_a_form_that_runs(model, architecture)
    config, template = model.config, None if embedder else template_of(tokenizer)
    try:
        chats = (
            Chats(template.render(EXCHANGE), reply_ends(template), reply_tokens(template))
            if template
            else None
        )
    except Refused:  # it may want a system turn, or tools
        chats = None
    vocabulary = vocabulary_for(tokenizer, config, architecture, origin, chats)
    settings = {
        **{f"{architecture.name}.{key}": x for key, x in settings_for(model, architecture).items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.settings.items()},
        **({"general.name": vocabulary.model_name} if vocabulary.model_name else {}),
        **({"tokenizer.chat_template": template.source} if template else {}),
        **(embedder_settings(embedder, architecture.name) if embedder else {}),
    }
    lines += vocabulary.caveats
    if embedder:
        lines.append(
            f"llama.cpp does not cut texts to {embedder.longest(config.context):,} tokens, as llmhip does."
        )
        lines += [
            f"llama.cpp and Ollama add no prompt. For its {name!r} prompt, start the text with {text!r}."
            for name, text in embedder.used_prompts.items()
        ]
    go_template = go_template_for(template, vocabulary.opening)
    if architecture.has_own_chats and _OLLAMAS_TURN_END not in vocabulary.stops and not embedder:
        lines.append(
            f"Ollama writes every chat for {architecture.name} in a template of its own, which is not this "
            "model's. Use llama.cpp, or Ollama's raw prompts."
        )
    elif go_template is None:
        lines.append(
            "The chat template is too irregular for a Modelfile, so Ollama must use the Jinja one. "
            "To be sure that it does, start its server with OLLAMA_GO_TEMPLATE=0."
        )
    if is_opt_in := bool(template and _reasons_only_if_asked(template)):
        lines.append(
            "This chat template asks for reasoning only with enable_thinking, which llama.cpp and Ollama "
            "turn on by default. The commands below turn it off, as it is in llmhip chat."
        )
    recipe = modelfile_text(name, go_template, vocabulary.stops).encode()

    with staging(path.parent, path.name) as scratch:
        weights = list(weights_for(model, architecture))
        lines += write_gguf(
            scratch / path.name, architecture.name, config, settings, weights, precision, origin
        )
        modelfile = _place_for(recipe, path)
        (scratch / modelfile.name).write_bytes(recipe)
        publish(scratch)
    return lines + _commands(
        path, modelfile, is_chat=template is not None, is_embedder=bool(embedder), without_reasoning=is_opt_in
    )


def _reasons_only_if_asked(template: ChatTemplate) -> bool:
    prompt = partial(template.render, EXCHANGE[:1], add_generation_prompt=True)
    try:
        return prompt() != prompt(variables={"enable_thinking": True})
    except Refused:
        return False


def _place_for(recipe: bytes, model: Path) -> Path:
    """The first name that is free, or that holds just this already."""
    stems = chain(["", f"{model.stem}."], (f"{model.stem}.{number}." for number in count(2)))
    places = (model.with_name(f"{stem}Modelfile") for stem in stems)
    return next(p for p in places if not os.path.lexists(p) or (p.is_file() and p.read_bytes() == recipe))


def _commands(
    model: Path, modelfile: Path, *, is_chat: bool, is_embedder: bool, without_reasoning: bool
) -> list[str]:
    name = "-".join(re.findall(r"[a-z0-9][a-z0-9_.]*", model.stem.lower()))[:80] or "model"  # as Ollama takes
    run = f"llama-cli -m {as_word(model)}" if is_chat else f"llama-completion -m {as_word(model)} -p TEXT"
    run, text = (f"llama-server -m {as_word(model)} --embeddings", " TEXT") if is_embedder else (run, "")
    if without_reasoning:
        run, text = f"{run} --reasoning off", " --think=false"
    return [
        f"{modelfile}: for Ollama",
        f"llama.cpp: {run}",
        f"Ollama:    ollama create {name} -f {as_word(modelfile)} && ollama run {name}{text}",
    ]
