"""Runs that start from the same model share one read-only file, through hard links.

Only a file that a run converted is ever linked, never the user's. No copy lies outside the runs, so the disk
comes back with the last of them. The cache only says where to look: without it, or without links, a run
converts a copy of its own.
"""

import fcntl
import filecmp
import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from llmhip._base.files import user_cache
from llmhip._base.hub import HubName
from llmhip._base.own_files import fingerprint
from llmhip._base.scratch import PREFIX
from llmhip._formats.model import Model
from llmhip._formats.model_file import write_model
from llmhip._models.runs import model_named
from llmhip._train.folder import RunFolder

_RECORD = ".llmhip-shared.json"  # beside the model
_PLACES = "places.txt"  # each folder that has held a run, after the number of its file system
_WRITABLE = 0o222


class _Record(NamedTuple):
    source: str | None  # the stamp of what it was converted from
    fingerprint: str
    identity: str


class _Copy(NamedTuple):
    path: Path
    record: _Record


class SharedModel:
    """Puts the first model in one run."""

    def __init__(self, run: RunFolder, note: Callable[[str], None]) -> None:
        self._run, self._note = run, note
        self._stamp: str | None = None
        self._source: _Copy | None = None  # if the source is itself a run's copy
        self.shared_with: Path | None = None

    def was_converted(self, origin: str) -> bool:
        """To be asked before `origin` is opened, so that a later change gives it another stamp."""
        copy = _copy_in(Path(origin).parent)
        self._stamp, self._source = _stamp(origin), copy if copy and copy.path == Path(origin) else None
        return any(self._converted())

    def forget_source(self) -> None:
        """For a model that differs from the one that was asked about."""
        self._stamp = self._source = None

    @contextmanager
    def writing(self, path: Path, model: Model) -> Iterator[str]:
        """Gives the file's fingerprint. Runs with the same source wait until it has been moved into place."""
        with self._taking_turns():
            linked = (copy.record for copy in self._converted() if self._link(path, copy))
            record = next(linked, None) or self._convert(path, model)
            path.with_name(_RECORD).write_text(json.dumps(record._asdict()), "utf-8")
            with suppress(OSError):
                self._list_place()
            yield record.fingerprint

    def _convert(self, path: Path, model: Model) -> _Record:
        """Another source may give the same bytes, as after an upgrade or a second download."""
        write_model(path, model)
        written, link = fingerprint(path), path.with_stem("link")
        for copy in self._copies():
            if copy.record.fingerprint == written and self._link(link, copy, equal_to=path):
                link.replace(path)
                return copy.record._replace(source=self._stamp)
        with path.open("rb") as file:  # the checkpoints that depend on it are synced too
            os.fsync(file.fileno())
        with suppress(OSError):  # where there are no permissions, it is not shared
            path.chmod(path.stat().st_mode & ~_WRITABLE)
        return _Record(self._stamp, written, _identity(path))

    def _link(self, path: Path, copy: _Copy, equal_to: Path | None = None) -> bool:
        """It is checked once it is linked, when its own run can no longer take it away."""
        try:
            os.link(copy.path, path)
        except OSError:
            return False
        if _identity(path) == copy.record.identity and (
            filecmp.cmp(path, equal_to, shallow=False)
            if equal_to
            else fingerprint(path) == copy.record.fingerprint
        ):
            is_own = copy.path.resolve().is_relative_to(self._run.path.resolve())
            self.shared_with = None if is_own else copy.path
            return True
        path.unlink()
        return False

    # ---- Where to look

    def _converted(self) -> Iterator[_Copy]:
        if self._source:
            yield self._source
        if self._stamp:
            yield from (copy for copy in self._copies() if copy.record.source == self._stamp)

    def _copies(self) -> Iterator[_Copy]:
        """Runs are found by the folder that they lie in, so they may be renamed."""
        run = self._run.path.resolve()
        patterns = [f"{glob.escape(str(run))}/{PREFIX}*/init"]  # its own, which a fresh start has set aside
        patterns += [f"{glob.escape(place)}/*/init" for place in (str(run.parent), *self._listed_places())]
        # Unlike pathlib, glob skips every folder that cannot be read.
        folders = (name for each in patterns for name in sorted(glob.glob(each)))  # noqa: PTH207
        copies = filter(None, map(_copy_in, map(Path, folders)))
        return iter({copy.record: copy for copy in copies}.values())  # one link to each file

    def _listed_places(self) -> list[str]:
        """On this run's file system. Others are no use, and may not answer."""
        device = f"{self._run.path.stat().st_dev}\t"
        with suppress(OSError):
            lines = os.fsdecode((_cache() / _PLACES).read_bytes()).replace("\0", "").split("\n")
            return [line.removeprefix(device) for line in lines if line.startswith(device)]
        return []

    def _list_place(self) -> None:
        if (place := str(self._run.path.resolve().parent)) not in self._listed_places():
            with (_cache() / _PLACES).open("ab") as file:
                file.write(os.fsencode(f"{self._run.path.stat().st_dev}\t{place}\n"))

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                lock = stack.enter_context((_cache() / f"{self._stamp or 'other'}.lock").open("ab"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self._note("Waiting for another run to convert its model, which this one may share.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _cache() -> Path:
    (folder := user_cache() / "shared-models").mkdir(parents=True, exist_ok=True)
    return folder


def _identity(path: Path) -> str:
    """It survives linking and renaming, but not writing or copying."""
    status = path.lstat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _copy_in(folder: Path) -> _Copy | None:
    """If it is this user's, and is as a run left it."""
    with suppress(OSError, ValueError, TypeError):
        status = (path := model_named(folder / "model")).lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & _WRITABLE:
            record = _Record(**json.loads((folder / _RECORD).read_bytes()))
            return _Copy(path, record) if record.identity == _identity(path) else None
    return None


def _stamp(origin: str) -> str | None:
    """Changes with the source and with the code that converts it. None if a change could be missed."""
    path, source = Path(origin), list[object]()
    try:
        if path.is_dir():
            files = sorted(filter(Path.is_file, path.iterdir()))
            if any(b"/" in file.read_bytes() for file in files if file.name.endswith(".index.json")):
                return None  # it has shards in other folders
        elif path.exists():  # a trained model takes its untrained tensors from its run
            files, source = [path], [model_named(path.parent / "init/model").exists()]
        else:
            files, source = [], [HubName.parse(origin).commit]
        source += [(file.name, _identity(file.resolve()), file.stat().st_ctime_ns) for file in files]
    except OSError:
        return None
    code = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(repr((source, code)).encode()).hexdigest()[:32] if any(source) else None
