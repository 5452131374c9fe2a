"""A tokenizer, and the file that holds it: llm.c's table of tokens, then the original files."""

import hashlib
import io
import re
import struct
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._formats.header import HEADER_BYTES, Format, check_header, pack_header, read_header, unpack_header

END_OF_TEXT = "<|endoftext|>"
GPT2_VOCAB = 50257
LONGEST_PIECE = 255

DATA_TOKENIZER = "tokenizer.bin"  # beside shards, and in a run folder
MODEL_TOKENIZER = "gpt2_tokenizer.bin"  # beside a converted model: the trainer's default, as in llm.c

_ADDED = struct.Struct("<ii")
_SPELLED_SPACES = re.compile("(?:▁)+".encode())
_GPT2_TABLE = "a622700e3255b4a6186e052c4c715c1d05634cb6041c12ab6c95c9ee0a2c9772"


@dataclass(frozen=True)
class Tokenizer:
    pieces: list[bytes]  # by id
    end_of_text: int
    files: dict[str, bytes] = field(
        default_factory=dict
    )  # as Transformers saved them. llm.c's file has none.
    added: dict[int, bool] = field(default_factory=dict)  # whether each added token is special
    is_unlike_gpt2: bool = False  # in how it makes tokens of text
    model_vocab: int = 0  # of the model that it lies beside, if that has another size
    start_token: int | None = None  # that opens every text. Release f72fa16 left it to the files.

    def fits(self, vocab: int) -> bool:
        """A special token that a model has no row for, such as an image token, is harmless until used."""
        return self.end_of_text < vocab and all(id_ in self.added for id_ in range(vocab, len(self.pieces)))

    @cached_property
    def table(self) -> bytes:
        return b"".join(bytes([len(piece)]) + piece for piece in self.pieces)

    @cached_property
    def has_gpt2s_tokens(self) -> bool:
        return len(self.pieces) == GPT2_VOCAB and hashlib.sha256(self.table).hexdigest() == _GPT2_TABLE

    @cached_property
    def merges(self) -> list[tuple[bytes, bytes]]:
        """For a table without its files. A piece joins the two parts that earlier merges reduce it to."""
        ranks: dict[tuple[bytes, bytes], int] = {}
        for id_, piece in enumerate(self.pieces):
            parts = [piece[i : i + 1] for i in range(len(piece))]
            while known := [(ranks[pair], i) for i, pair in enumerate(pairwise(parts)) if pair in ranks]:
                _, i = min(known)
                parts[i : i + 2] = [parts[i] + parts[i + 1]]
            if len(parts) == 2 and id_ != self.end_of_text:
                ranks[parts[0], parts[1]] = id_
        return list(ranks)

    @cached_property
    def unmerged(self) -> dict[int, str]:
        """The special tokens of a table without its files: those that no merge makes."""
        if self.has_gpt2s_tokens:
            return {self.end_of_text: END_OF_TEXT}
        merged = {left + right for left, right in self.merges}
        first_ids = {piece: id_ for id_, piece in reversed(list(enumerate(self.pieces)))}
        return {
            id_: piece.decode(errors="replace")
            for id_, piece in enumerate(self.pieces)
            if id_ == self.end_of_text or first_ids[piece] != id_ or not (len(piece) == 1 or piece in merged)
        }


def byte_tokenizer() -> Tokenizer:
    return Tokenizer([bytes([byte]) for byte in range(256)] + [END_OF_TEXT.encode()], end_of_text=256)


def write_tokenizer(path: Path, tokenizer: Tokenizer) -> None:
    path.write_bytes(tokenizer_bytes(tokenizer))


def tokenizer_bytes(tokenizer: Tokenizer) -> bytes:
    files = _zipped(tokenizer.files) if tokenizer.files else b""
    added = b"".join(_ADDED.pack(*token) for token in tokenizer.added.items())
    ours = len(tokenizer.added), len(files), tokenizer.is_unlike_gpt2, tokenizer.model_vocab
    start = tokenizer.start_token is not None, tokenizer.start_token or 0
    header = pack_header(
        Format.TOKENIZER_FILE, 2, len(tokenizer.pieces), tokenizer.end_of_text, *ours, *start
    )
    return header + tokenizer.table + added + files


def read_tokenizer(path: Path) -> Tokenizer:
    read_header(path, Format.TOKENIZER_FILE, 1, 2)  # before reading all of what may be any file
    return tokenizer_from(path.read_bytes(), path)


def tokenizer_from(content: bytes, path: Path) -> Tokenizer:
    header = check_header(unpack_header(content), path, Format.TOKENIZER_FILE, 1, 2)
    version, count, end_of_text, added_count, files_bytes, is_unlike_gpt2, model_vocab = header[:7]
    start_token = header[8] if header[7] else None
    if version == 1:
        end_of_text = GPT2_VOCAB - 1
    pieces: list[bytes] = []
    with io.BytesIO(content) as file:
        file.seek(HEADER_BYTES)
        while len(pieces) < count and (size := file.read(1)) and len(piece := file.read(size[0])) == size[0]:
            pieces.append(piece)
        rest = file.read()
    damaged = UserError(f"{path}: is cut short or damaged. Copy or make it again.")
    added_bytes = added_count * _ADDED.size
    if len(pieces) != count or not all(0 <= id_ < count for id_ in (end_of_text, start_token or 0)):
        raise damaged
    if min(added_count, files_bytes) < 0 or len(rest) != added_bytes + files_bytes:
        raise damaged
    added = {id_: bool(special) for id_, special in _ADDED.iter_unpack(rest[:added_bytes])}
    try:
        files = _unzipped(rest[added_bytes:]) if files_bytes else {}
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError) as error:
        raise damaged from error
    if is_unlike_gpt2:
        _decode_spaces(pieces, added)
    return Tokenizer(pieces, end_of_text, files, added, bool(is_unlike_gpt2), model_vocab, start_token)


def _decode_spaces(pieces: list[bytes], added: dict[int, bool]) -> None:
    """Release f72fa16 stored Gemma's added runs of spaces as its vocabulary spells them."""
    for id_, is_special in added.items():
        if not is_special and 0 <= id_ < len(pieces) and _SPELLED_SPACES.fullmatch(pieces[id_]):
            pieces[id_] = pieces[id_].replace("▁".encode(), b" ")


def _zipped(files: dict[str, bytes]) -> bytes:
    """With no dates and no compression, so that the same files always give the same bytes."""
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return stored.getvalue()


def _unzipped(stored: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("we compress none")
        return {name: archive.read(name) for name in archive.namelist()}
