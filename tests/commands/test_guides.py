"""Follows each page in docs/guides as its reader would, with tiny random models in place of the hub's.

A page's sh and python blocks run in order, in one folder. A comment just above a block changes that:

    <!-- file: NAME -->                            saves the block as NAME
    <!-- not run: REASON -->                       skips it
    <!-- test: `OLD` as `NEW`, `OLD` as `NEW` -->  makes it quicker to run
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.chats import save_tokenizer
from tests.support.encoders import save_encoder
from tests.support.families import family_model

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
BLOCK = re.compile(r"(?:^<!-- (file|not run|test): ([^\n]*) -->\n+)?^```(\w*)\n(.*?)^```$", re.M | re.S)
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}
TEMPLATES = {
    "HuggingFaceTB/SmolLM2-135M": None,
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2",
    "Qwen/Qwen3-8B": "qwen3",
}
MPI_SETTINGS = ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, make):
    """What a reader has at hand. A folder wins over a hub's model of the same name."""
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        save_encoder(EMBEDDER, "bert")
    for name, template in TEMPLATES.items():
        vocab = len(save_tokenizer(folder / name, template))
        sizes = {"vocab_size": vocab, "max_position_embeddings": 1024, "hidden_size": 32}
        family_model("qwen3", **sizes, pad_token_id=None).save_pretrained(folder / name)
    prose = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md")))
    (folder / "shakespeare.txt").write_bytes(prose.encode("ascii", "ignore")[:40_000])
    for name in ("train_gpt2", "train_gpt2amd"):
        (folder / name).symlink_to(make("build/train_gpt2"))
    return folder


@pytest.fixture
def follow(prepared, tmp_path):
    """Returns how many of a page's blocks it ran."""
    folder = shutil.copytree(prepared, tmp_path / "reader", symlinks=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment |= {f"OMPI_{name}": "1" for name in MPI_SETTINGS}

    def run(page):
        ran = 0
        for verb, argument, language, code in BLOCK.findall(page):
            if verb == "file":
                (folder / argument).write_text(code, "utf-8")
            elif verb != "not run" and language not in ("text", "json"):
                assert language in INTERPRETERS, f"Say whether this block is sh, python or text:\n{code}"
                command = [*INTERPRETERS[language], shrunk(code, argument)]
                result = subprocess.run(
                    command, cwd=folder, env=environment, input="", capture_output=True, text=True
                )
                assert result.returncode == 0, code + result.stdout + result.stderr
                ran += 1
        return ran

    return run


def shrunk(code, changes):
    for old, new in re.findall(r"`([^`]+)` as `([^`]*)`", changes):
        assert old in code, f"{old} is not in:\n{code}"
        code = code.replace(old, new)
    return code


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_works_when_followed(follow, require_tool, guide):
    page = guide.read_text("utf-8")
    if "mpirun" in page:
        require_tool("mpirun")
    assert follow(page) > 0


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nllmhip inspect --no-such-option | cat\ntrue\n```", "No such option"),
        ("```python\nopen('absent.txt')\n```", "FileNotFoundError"),
        ("```\nllmhip --help\n```", "Say whether"),
        ("<!-- test: `-x 100` as `-x 1` -->\n```sh\ntrue\n```", "-x 100 is not in"),
    ],
    ids=["option", "script", "language", "shrinking"],
)
def test_a_stale_guide_fails(follow, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(page)
