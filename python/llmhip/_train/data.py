"""A run's shards, and the record of what they were made from."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from llmhip import _prepare
from llmhip._base.errors import UserError
from llmhip._base.files import blocks_of, staging
from llmhip._formats.shards import read_shard
from llmhip._formats.tokenizer import DATA_TOKENIZER, Tokenizer, write_tokenizer
from llmhip._prepare.splitting import digest_of
from llmhip._readers.inputs import require_data
from llmhip._settings import DEFAULTS, Settings, Use, names_for
from llmhip._tasks import Data, Start, splitter_for, task_of, task_to_read
from llmhip._train.folder import RunFolder

# The settings that name files, and where the record lists those.
INPUTS = {"inputs": "sources", "val_data": "val_sources"}
# How files are read, but for the tokenizer, whose default is the model's.
READING = {name: DEFAULTS[name] for name in names_for(Use.READS) if name not in ("tokenizer", *INPUTS)}
STREAM, DATA_SET = "stream", "data set"  # in place of a digest
_HELD_OUT_CHATS = "held-out chats"

Sources = dict[str, str]
Identified = dict[str, Sources]  # for each of INPUTS that was named


def identify(settings: Settings) -> Identified:
    for name in INPUTS:  # before a model is downloaded
        require_data(settings.get(name, ()), settings.get("format"))
    return {name: _identify(settings[name]) for name in INPUTS if name in settings}


def _identify(inputs: Sequence[str]) -> Sources:
    """Each file's digest, in the order of reading."""
    sources = {}
    for name in inputs:
        files = _prepare.input_files([name]) if not _is_stream(name) else []
        if not files and not Path(name).is_dir():
            sources[name] = STREAM if _is_stream(name) else f"{DATA_SET} {name}"
        sources |= {str(file): _digest(file) for file in files}
    return sources


def is_from(run: RunFolder, named: Identified) -> bool:
    record = _read_record(run)
    return all(
        list(sources.items()) == list(record[INPUTS[name]].items()) and STREAM not in sources.values()
        for name, sources in named.items()
    )


def is_ready(run: RunFolder, settings: Settings, tokenizer: Tokenizer, start: Start) -> bool:
    """Whether the shards are what `make` would write from their sources."""
    if not run.sources.exists():
        return False
    record = _read_record(run)
    before = record["reading"] | record["found"], bool(record["val_sources"])
    if before != (_reading(record["found"] | settings), "val_data" in settings):
        return False
    task = task_of(record["found"] | settings)
    longest = task.longest(settings, start)
    if task.limits_validation and record.get("scored", _scored(settings)) != _scored(settings):
        return False
    wanted = task.data_tokenizer(tokenizer, _as_read(settings, _frozen_model(run, settings)), longest)
    return not task.misfit(prepared(run), longest) and run.data_tokenizer() == wanted


def make(run: RunFolder, settings: Settings, named: Identified, tokenizer: Tokenizer, start: Start) -> str:
    """Returns a summary for the user."""
    named = identify({name: settings[name] for name in settings.keys() - named}) | named
    reading = _as_read(settings, _frozen_model(run, settings))
    asked = task_to_read(reading)
    sides, longest = _prepare.sides_of(settings["inputs"], reading), asked.longest(settings, start)
    run.own.remove([run.sources])
    _prepare.earlier_shards(run.own, run.data)
    with staging(run.data) as scratch:
        task, splitter = splitter_for(sides, reading, tokenizer, longest)
        write_tokenizer(scratch / DATA_TOKENIZER, splitter.tokenizer)
        summary = splitter.write(scratch, task.most_held(settings, start))
        run.own.add(scratch, instead_of=run.own.inside(run.data))
    record: Settings = {"reading": _reading(settings), "scored": _scored(settings), "tokens": summary.digest}
    if task.holds_out_chats and not sides.val.sources:
        record["validation"] = _HELD_OUT_CHATS
    found = {"task": task is not asked and task.name, "date": summary.date}
    record["found"] = {name: value for name, value in found.items() if value and name not in settings}
    record["cut_at"] = longest if summary.has_cut else None
    run.write_yaml(run.sources, record | {key: named.get(name, {}) for name, key in INPUTS.items()})
    return summary.describe(run.data)


def changes(run: RunFolder, settings: Settings, named: Identified) -> list[str]:
    """How the named files differ from what the run was trained on. They may have moved."""
    record = _read_record(run)
    pairs = [(record[INPUTS[name]], sources) for name, sources in named.items()]
    if any(STREAM in sources.values() for pair in pairs for sources in pair):  # only its tokens identify it
        if settings.get("chat_template", "none") != "none":  # which the run's tokenizer has already
            settings = settings | {"chat_template": "tokenizer"}
        reading, tokenizer = _as_read(settings), run.data_tokenizer()
        digest = splitter_for(_prepare.sides_of(settings["inputs"], reading), reading, tokenizer)[1].digest()
        before = record.get("tokens") or digest_of(map(read_shard, run.shards("val") + run.shards("train")))
        return [] if digest == before else ["the piped input gives other tokens"]
    return [change for pair in pairs for change in _changes(*pair)]


def _changes(before: Sources, now: Sources) -> list[str]:
    old, new = set(before.values()), set(now.values())
    found = [
        f"{name} {'has changed' if name in before else 'is new'}" for name in now if now[name] not in old
    ]
    found += [f"{name} is gone" for name in before if before[name] not in new and name not in now]
    if not found and list(before.values()) != list(now.values()):
        return ["the same texts come in another order or number"]
    return found


def markers_of(run: RunFolder) -> Settings:
    """As a setting, if they stayed text."""
    is_text = run.sources.exists() and _read_record(run)["reading"]["markers"] == "text"
    return {"markers": "text"} if is_text else {}


def found_settings(run: RunFolder) -> Settings:
    """Those that reading the data settled, and that another day or model might settle otherwise."""
    return dict(_read_record(run)["found"])


def validates_on_held_out_chats(run: RunFolder) -> bool:
    """Rather than on texts, on pairs, or on validation data that came from the user."""
    return run.sources.exists() and _read_record(run).get("validation") == _HELD_OUT_CHATS


def prepared(run: RunFolder) -> Data:
    cut_at = run.sources.exists() and _read_record(run).get("cut_at")
    return Data(run.shards("train"), run.shards("val"), run.data / DATA_TOKENIZER, cut_at or 0)


def _frozen_model(run: RunFolder, settings: Settings) -> Path | None:
    return run.first_model if settings.get("lora") and run.first_model.exists() else None


def _as_read(settings: Settings, frozen_model: Path | None = None) -> _prepare.Settings:
    val_data = settings.get("val_data", ())
    return _prepare.Settings(**_reading(settings), val_data=val_data, frozen_model=frozen_model)


def _reading(settings: Settings) -> Settings:
    return {name: settings.get(name, default) for name, default in READING.items()}


def _scored(settings: Settings) -> list[str]:
    """What limits the validation split, if anything does."""
    names = ("val_batches", "batch_size", "seq_len", "gpus") * (settings.get("val_batches", -1) >= 0)
    return [str(settings.get(name)) for name in names]


def _read_record(run: RunFolder) -> dict[str, Any]:
    try:
        record = {"val_sources": {}, "found": {}} | yaml.safe_load(run.sources.read_bytes())
        if "least_tokens" in record:  # the first form, when --markers was text and 0.1 was the only default
            record["reading"]["markers"] = "text"
            if record["reading"]["val_fraction"] == 0.1:
                record["reading"]["val_fraction"] = None
        return dict(record, sources=dict(record["sources"]), reading=READING | record["reading"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{run.sources}: is damaged. Restore it, or choose another folder with -o."
        ) from error


def _is_stream(name: str) -> bool:
    return name == "-" or Path(name).is_fifo() or Path(name).is_char_device()


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()
