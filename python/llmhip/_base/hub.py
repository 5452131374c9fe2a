"""Hugging Face folders, on this machine or on the hub."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.files import writing

GPT2 = "openai-community/gpt2"
_GPT2_NAMES = r"(openai-community/)?gpt2(-medium|-large|-xl)?"
_DEFAULT_BRANCH = "main"
_QUIET_SECONDS = 1.0


class NotSupplied(UserError):
    """The hub is out of reach, or lacks the name."""


class HubName(NamedTuple):
    """OWNER/NAME or OWNER/NAME@REVISION. Pinning adds @COMMIT to either."""

    repository: str
    revision: str | None
    commit: str | None

    @classmethod
    def parse(cls, source: str) -> "HubName":
        """A path has no revision, whatever its name."""
        found = re.fullmatch(r"(\w[^@]*)(?:@(.+?))??(?:@([0-9a-f]{40}))?", source)
        return cls(*found.groups()) if found and not os.path.lexists(source) else cls(source, None, None)

    def is_named_by(self, other: "HubName") -> bool:
        """By its commit, or by the name that it was pinned from, wherever that points now."""
        is_same_name = (other.revision or _DEFAULT_BRANCH) == (self.revision or _DEFAULT_BRANCH)
        same = other.commit == self.commit if other.commit else is_same_name
        return same and other.repository == self.repository


def pinned(source: str) -> str:
    """A hub name with the commit that it stands for now, so that all its files come from that one."""
    if Path(source).is_dir() or HubName.parse(source).commit:
        return source
    snapshot = fetch_folder(source, "config.json", "adapter_config.json")  # a folder named by its commit
    return f"{source}@{snapshot.name}"


@contextmanager
def using_token(token: str | None) -> Iterator[None]:
    """For downloads, in place of the user's login. Every client of the hub reads this variable."""
    before = os.environ.get("HF_TOKEN")
    if token:
        os.environ["HF_TOKEN"] = token
    try:
        yield
    finally:
        if token and before is None:
            del os.environ["HF_TOKEN"]
        elif token and before is not None:
            os.environ["HF_TOKEN"] = before


def fetch_folder(source: str, *patterns: str, show_progress: bool = False) -> Path:
    """`source` if it is a folder, else the hub's cache of that model, with the files that match."""
    if Path(source).is_dir():
        return Path(source)

    from huggingface_hub import snapshot_download, utils  # which has the errors in every version

    repository, revision, commit = HubName.parse(source)
    try:
        with (
            nullcontext() if show_progress and sys.stderr.isatty() else _without_progress_bars(),
            _writing_to_cache(),
        ):
            wanted: dict[str, Any] = {"revision": commit or revision, "allow_patterns": list(patterns)}
            return Path(snapshot_download(repository, **wanted, tqdm_class=_late_progress_bar()))
    except utils.RevisionNotFoundError as error:
        raise NotSupplied(
            f"{source}: the hub has no such branch, tag or commit of that model. "
            f"Choose one at https://huggingface.co/{repository}/commits, or leave the revision out."
        ) from error
    except utils.GatedRepoError as error:
        raise NotSupplied(
            f"{source}: is gated. Accept its terms at https://huggingface.co/{repository}, and then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except utils.RepositoryNotFoundError as error:
        raise NotSupplied(
            f"{_not_here(source)}\nIf you meant a hub name: the hub has no such model. Names look like "
            "HuggingFaceTB/SmolLM2-135M. For a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except utils.HFValidationError as error:
        raise UserError(_not_here(source)) from error
    except UserError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        if re.fullmatch(_GPT2_NAMES, source):  # a default, which its user may never have typed
            raise NotSupplied(
                f"{source}: the download failed. Check the connection. ({reason(error)})"
            ) from error
        if (refusal := _refusal_in(error)) and not Path(source).parent.is_dir():
            raise NotSupplied(
                f"{source}: the hub refused to supply it ({refusal}). If it is gated or private, log in with "
                "`hf auth login` or set HF_TOKEN. If you meant a file or folder here, check the path."
            ) from error
        raise NotSupplied(
            f"{_not_here(source)}\nIf you meant a hub name: the download failed, so check the name and the "
            f"connection. ({reason(error)})"
        ) from error


def _refusal_in(error: Exception) -> str:
    """The status and the server's reason, if the hub answered but denied access. The client wraps those."""
    for each in (error, error.__cause__):
        if (status := getattr(getattr(each, "response", None), "status_code", None)) in (401, 403):
            return f"{status}: {getattr(each, 'server_message', None) or 'no reason given'}"
    return ""


def _not_here(source: str) -> str:
    """This comes first, since any mistyped path is also tried as a hub name."""
    cause = "is a file, but a folder is needed" if Path(source).exists() else "no such file or folder here"
    return f"{source}: {cause}. Check the path."


def _writing_to_cache() -> AbstractContextManager[None]:
    from huggingface_hub.constants import HF_HUB_CACHE

    return writing(Path(HF_HUB_CACHE), "set HF_HUB_CACHE to another folder")


def _late_progress_bar() -> Any:
    """The hub draws its bars even if every file is in the cache. These wait to see whether there is work."""
    from huggingface_hub.utils.tqdm import tqdm

    usual: Any = tqdm

    class LateBar(usual):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._due = time.monotonic() + _QUIET_SECONDS
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS})

        def display(self, *arguments: Any, **options: Any) -> Any:  # which `delay` alone does not hold back
            return time.monotonic() >= self._due and super().display(*arguments, **options)

    return LateBar


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def fetch_dataset_file(dataset: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with _writing_to_cache():
            return Path(hf_hub_download(dataset, name, repo_type="dataset"))
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{dataset}: the hub did not supply {name} ({reason(error)}). "
            "Check the connection, or give a copy of the file."
        ) from error


def reason(error: Exception) -> str:
    """The hub's own words, on one line."""
    return " ".join(str(error).split()) or type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: is not valid JSON ({error}). Copy or save it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path}: does not hold a JSON object. Copy or save it again.")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
