"""The files of the machine under inspection, which may be a copy in a folder. The environment is ours."""

import errno
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from llmhip._base.errors import UserError

MOST_LINKS = 40  # as in Linux
MOST_TEXT_BYTES = 2 << 20  # under /proc/sys, Linux refuses a read of 4 MiB or more


class Sysroot:
    """Takes and returns paths as that machine spells them. As under chroot, no link or `..` leads out."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder}: is not a folder. --sysroot takes one that holds sys/ and dev/.")
        self.folder = folder

    def resolve(self, path: str) -> PurePosixPath:
        resolved, pending, links = PurePosixPath("/"), path.split("/"), 0
        while pending:
            name = pending.pop(0)
            step = resolved.parent if name == ".." else resolved / name
            try:
                target = str(self._here(step).readlink()) if step != resolved and step.name else None
            except OSError:  # no link, or a fault that opening will meet too
                target = None
            if target is None:
                resolved = step
                continue
            if (links := links + 1) > MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            pending[:0] = target.split("/")
            if target.startswith("/"):
                resolved = PurePosixPath("/")
        return resolved

    def locate(self, path: str) -> Path:
        """Where this process can open it."""
        return self._here(self.resolve(path))

    def exists(self, path: str) -> bool:
        try:
            return self.locate(path).exists()
        except OSError:
            return False

    def read(self, path: str) -> str:
        with regular_file(self.locate(path)).open("rb") as file:
            return file.read(MOST_TEXT_BYTES).decode(errors="replace").strip()

    def text(self, path: str) -> str:
        """Empty if it cannot be read: for files that a healthy machine can lack."""
        try:
            return self.read(path)
        except OSError:
            return ""

    def names(self, folder: str) -> list[str]:
        """With 9 before 10."""
        return sorted((entry.name for entry in self.locate(folder).iterdir()), key=natural_order)

    def glob(self, folder: str, pattern: str) -> list[str]:
        first, _, rest = pattern.partition("/")
        try:
            found = [
                f"{folder.rstrip('/')}/{name}" for name in self.names(folder) if fnmatchcase(name, first)
            ]
        except OSError:
            return []
        return [path for inner in found for path in self.glob(inner, rest)] if rest else found

    def open_error(self, device: str) -> int:
        """The errno from opening it as the GPU runtime does, or 0."""
        try:
            os.close(os.open(self.locate(device), os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY))
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    def _here(self, path: PurePosixPath) -> Path:
        return self.folder.joinpath(*path.parts[1:])


def regular_file(path: Path) -> Path:
    """Refuses a pipe or a device, which could be read for ever."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return path


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def search_path() -> list[str]:
    return [
        folder for folder in (*os.get_exec_path(), "/usr/local/bin", "/usr/bin") if folder.startswith("/")
    ]
