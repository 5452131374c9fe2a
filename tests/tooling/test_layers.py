"""Folders are layers: includes and imports point only down, and few files lie loose."""

import ast
import re
from pathlib import Path

import pytest

from tests.conftest import ROOT

# From the top. Those that share a line may not use each other.
C_LAYERS = [
    "run", "checkpoint infer device", "job", "options", "objective", "network", "report", "ranks", "data",
    "formats", "optim", "layers", "model", "cpu gpu", "machine", "ops", "base",
]  # fmt: skip
PYTHON_LAYERS = [
    "__main__", "__init__", "_cli", "_autotrain", "_train", "_use", "_parity", "_tasks", "_trainer",
    "_prepare", "_readers _holdout", "_records", "_models", "_gguf", "_weights _chat",
    "_tokenizers _families", "_formats", "_build", "_diagnose/explain", "_diagnose/doctor",
    "_diagnose", "_settings", "_base",
]  # fmt: skip


def sources_in(root):
    return [path for path in root.rglob("*") if path.suffix in (".c", ".h", ".hip", ".py")]


def depths(layers):
    return {name: index for index, line in enumerate(layers) for name in line.split()}


def upward(root, layers, uses):
    """Every folder with code is a layer of its own, however deep it lies, and so is each loose file."""
    depth = depths(layers)

    def layer(path):
        name = path.stem if path.parent == root else str(path.parent.relative_to(root))
        return "gpu" if name == "gpu/arch" else name  # whose cores are written in gpu/pack.h's types

    assert set(map(layer, sources_in(root))) == depth.keys()
    return [
        f"{user.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
        for user, used in uses
        if layer(user) != layer(used) and depth[layer(used)] <= depth[layer(user)]
    ]


def test_includes_point_down():
    root = ROOT / "llmc"
    uses = [
        (path, (path.parent / name).resolve())
        for path in sources_in(root)
        for name in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
    ]
    assert upward(root, C_LAYERS, uses) == []


def imported(path):
    """The files of the package that it imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
        for each in node.names if isinstance(node, ast.ImportFrom | ast.Import) else ():
            name = Path(*f"{getattr(node, 'module', '')}.{each.name}".split("."))
            files = (
                ROOT / "python" / module / end for module in (name, name.parent) for end in ("", "__init__")
            )
            if name.parts[0] == "llmhip":
                yield next(filter(Path.exists, (file.with_suffix(".py") for file in files)))


def test_imports_point_down():
    root = ROOT / "python/llmhip"
    uses = [(path, used) for path in sources_in(root) for used in imported(path)]
    assert upward(root, PYTHON_LAYERS, uses) == []


@pytest.mark.parametrize(("folder", "layers"), [("llmc", C_LAYERS), ("python/llmhip", PYTHON_LAYERS)])
def test_the_docs_list_the_layers_in_their_order(folder, layers):
    tree = re.search(
        rf"^{folder}/.*\n((?:  .*\n)+)", (ROOT / "docs/contributing/architecture.md").read_text(), re.M
    )[1]
    depth = {name: index for name, index in depths(layers).items() if "/" not in name and "__" not in name}
    listed = re.findall(r"^  (\w+)", tree, re.M)
    assert sorted(listed) == sorted(depth)
    assert listed == sorted(listed, key=depth.get)


@pytest.mark.parametrize("folder", ["llmc", "python/llmhip", "tests"])
def test_few_files_lie_loose(folder):
    assert sum(path.is_file() for path in (ROOT / folder).iterdir()) <= 8


def test_the_trainer_knows_no_family_by_name():
    sources = [ROOT / "train_gpt2.hip", *(path for path in (ROOT / "llmc").rglob("*") if path.is_file())]
    named = re.compile("(?<!o)llama|mistral|qwen|smollm|gemma", re.IGNORECASE)
    assert [path.name for path in sources if named.search(path.read_text())] == []
