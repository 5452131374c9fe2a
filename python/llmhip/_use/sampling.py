"""`llmhip sample`: continues a prompt."""

import codecs
import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

from llmhip._base.errors import UserError
from llmhip._base.terminal import without_control_codes
from llmhip._tokenizers.encoder import Encoder, Markers
from llmhip._use.inference import Computing, open_runner


def sample(
    model: str | Path,
    prompt: str = "",
    *,
    tokens: int = 100,
    past_end: bool = False,
    markers: Markers = "token",
    **settings: Any,
) -> Iterator[str]:
    """Yields the text that follows `prompt` as it is generated, in whole characters.

    It stops after `tokens`, or at any of the model's stop tokens unless `past_end`. Temperature 0 is greedy.
    """
    with open_runner(model, Computing.taken_from(settings)) as runner:
        encoder, context = Encoder(runner.tokenizer, markers), runner.config.context
        ids, pieces = encoder.encode_prompt(prompt), encoder.whole_pieces()
        runner.require_in_vocabulary(max(ids), "the prompt")
        if len(ids) > context:
            raise UserError(
                f"the prompt has {len(ids):,} tokens, but {runner.origin} reads at most {context:,}. "
                "Shorten it."
            )
        flags = {
            "-s": 1,
            "-g": tokens + 1,
            "-b": 1,
            "-t": min(len(ids) + tokens, context),
            "--prompt-tokens": ",".join(map(str, ids)),
            **drawing_flags(**settings),
            **runner.start_token_flags(),
        }
        with closing(runner.events(flags, "--stream")) as events:
            generated = (event["token"] for event in events if event["event"] == "token")
            yield from as_text(
                takewhile(lambda id_: past_end or id_ not in encoder.stop_ids, generated), pieces
            )


def drawing_flags(
    temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None, seed: int | None = None
) -> dict[str, object]:
    return {
        "--temperature": temperature,
        "--top-k": top_k or None,
        "--top-p": top_p,
        "--seed": random.SystemRandom().randrange(2**31) if seed is None else seed,
    }


def as_text(ids: Iterable[int], pieces: list[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")  # a token may end inside a character
    for id_ in ids:
        piece = pieces[id_] if id_ < len(pieces) else b""  # padding has no text
        if text := without_control_codes(decoder.decode(piece)):
            yield text
