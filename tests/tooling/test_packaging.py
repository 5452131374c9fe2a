"""Installs llmhip as a user would: in a new environment, away from the checkout, and without PyTorch."""

import os
import subprocess
import sys
import venv

from tests.conftest import ROOT

TINY = "layers=1,channels=16,heads=2,vocab=257,context=32"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def built_wheel(folder):
    """`build` makes it from the sdist, so it has only what that has."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the working tree, so that it has what is not committed yet, and lacks what git ignores."""
    git = ["git", f"--git-dir={folder}/llmhip.git"]
    run(*git, "init", "--bare", cwd=folder)
    git += [f"--work-tree={ROOT}", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message", "Everything", cwd=ROOT)
    return f"git+file://{folder}/llmhip.git"


def test_train_runs_from_a_wheel_and_from_a_git_url(tmp_path, require_tool, monkeypatch):
    require_tool("git")
    monkeypatch.delenv("LLMHIP_TRAINER", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    python, llmhip = tmp_path / "env/bin/python", tmp_path / "env/bin/llmhip"
    pip = [sys.executable, "-m", "pip", "--python", python]
    (tmp_path / "notes.txt").write_text("It trains, or says exactly why not.\n" * 100)

    outputs = []
    for source in (built_wheel, git_url):
        run(*pip, "install", "--no-compile", source(tmp_path), cwd=tmp_path)
        out = source.__name__
        command = [llmhip, "train", "notes.txt", "--init", TINY, "-x", "20", "--device", "cpu", "-o", out]
        outputs.append(run(*command, cwd=tmp_path))
        assert "from step 20," in outputs[-1]
        run(llmhip, "convert", out, f"{out}-export", cwd=tmp_path)
        package = next(tmp_path.glob("env/lib/*/site-packages/llmhip"))
        assert (package / "py.typed").exists()
        assert list(package.glob("_diagnose/explain/rules/*.toml"))
        assert not package.with_name("torch").exists()
        # Every trainer's sources, though only the CPU's is built here.
        shipped = {path.relative_to(package / "_native") for path in package.glob("_native/llmc/**/*")}
        assert shipped == {path.relative_to(ROOT) for path in ROOT.glob("llmc/**/*")}
        run(*pip, "uninstall", "--yes", "llmhip", cwd=tmp_path)

    # The cache is keyed by the sources, so sharing one build shows that both installs have the same.
    assert ["Building train_gpt2" in output for output in outputs] == [True, False]
