"""Models on a hub whose branches move, through the hub's own client."""

import hashlib
import io
import json
import shutil
import threading
import time
from contextlib import redirect_stderr
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import peft
import pytest
import torch
import yaml
from huggingface_hub import constants

from llmhip._models.sources import load
from tests.conftest import ROOT
from tests.support.families import save_family
from tests.support.helpers import llmhip, load_export

OLD, NEW = "a" * 40, "b" * 40
TRAIN = ["train", "text.txt", "-x", 2, "-b", 2, "-t", 16, "--lora", 2, "-o", "run"]


class Hub(BaseHTTPRequestHandler):
    """Serves owner/model. Each commit is the folder of that name."""

    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        verb, _, rest = path.partition("owner/model/")[2].partition("/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.refs.get(revision or "main", revision)
        if commit not in (OLD, NEW):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path.read_bytes() for path in Path(commit).iterdir()}
        if verb == "resolve" and name in files:
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": digest(files[name])})
        if name:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tree = [{"type": "file", "path": key, "size": len(x), "oid": digest(x)} for key, x in files.items()]
        facts = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        hub.refs |= hub.pushed
        return self.reply(200, json.dumps(tree if verb == "tree" else facts).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """`pushed` replaces `refs` as soon as the hub has answered once."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "LICENSE", "text.txt")
    save_family(OLD, "llama"), save_family(NEW, "llama", intermediate_size=40)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refs, server.pushed = {"main": OLD, "v1": OLD, "refs/pr/2": NEW}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def weights_from(source):
    llmhip("convert", source, "out.safetensors")
    weights = Path("out.safetensors").read_bytes()
    Path("out.safetensors").unlink()
    return weights


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    hub.refs["main"] = NEW
    for revision, commit in {"": NEW, "@v1": OLD, "@refs/pr/2": NEW, f"@{OLD}": OLD}.items():
        assert weights_from(f"owner/model{revision}") == weights_from(commit)
    assert "has no such branch, tag or commit" in llmhip("plan", "owner/model@v2", status=1)
    shutil.copytree(NEW, "owner/model@v1")
    assert weights_from("owner/model@v1") == weights_from(NEW)


def test_a_hub_name_is_inspected_as_its_folder_is_without_its_weights():
    for name, commit in (("owner/model", OLD), ("owner/model@refs/pr/2", NEW)):
        on_hub, here = (json.loads(llmhip("inspect", each, "--json")) for each in (name, commit))
        assert on_hub == here | {"path": name, "commit": commit}
    assert not list(Path("hub").rglob("*.safetensors"))


def test_a_push_during_the_download_mixes_no_files(hub):
    hub.pushed = {"main": NEW}
    assert weights_from("owner/model") == weights_from(OLD)


@pytest.mark.parametrize("name", ["owner/model", "owner/model@v1"])
def test_a_run_keeps_to_its_commit(hub, name):
    llmhip(*TRAIN, "--init", name)
    hub.refs |= {"main": NEW, "v1": NEW}
    assert yaml.safe_load(Path("run/settings.yaml").read_text())["init"] == f"{name}@{OLD}"
    assert json.loads(llmhip("inspect", "run", "--json"))["init"] == f"{name}@{OLD}"
    for same in (name, name if "@" in name else f"{name}@main", f"owner/model@{OLD}"):
        llmhip(*TRAIN, "--init", same)
    for other in ("owner/model@refs/pr/2", f"owner/model@{NEW}", f"owner/other@{OLD}"):
        assert "with other data or settings" in llmhip(*TRAIN, "--init", other, status=1)
    llmhip("train", "--config", "run/settings.yaml", "-o", "again")
    assert weights_from("again") == weights_from("run")


def test_a_peft_folder_names_the_commit_of_its_base(hub):
    llmhip(*TRAIN, "--init", "owner/model")
    hub.refs["main"] = NEW
    llmhip("convert", "run", "adapter", "--adapter"), llmhip("convert", "adapter", "merged")
    options = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (options["base_model_name_or_path"], options["revision"]) == ("owner/model", OLD)
    theirs, tokens = peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), torch.arange(3, 20)[None]
    with torch.no_grad():
        torch.testing.assert_close(load_export("merged")(tokens).logits, theirs(tokens).logits)

    options["base_model_name_or_path"] = OLD  # a folder, for which the revision means nothing
    Path("adapter/adapter_config.json").write_text(json.dumps(options))
    assert weights_from("adapter") == weights_from("run")


def test_a_downloaded_revision_needs_no_connection(monkeypatch):
    online = weights_from("owner/model@v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights_from("owner/model@v1") == weights_from(f"owner/model@{OLD}") == online


def test_only_a_download_shows_bars(monkeypatch):
    def shown_on_a_terminal():
        terminal = io.StringIO()
        terminal.isatty = lambda: True
        with redirect_stderr(terminal):
            load("owner/model")
        return terminal.getvalue()

    reply = Hub.reply

    def slowly(self, *arguments):
        time.sleep(1.2 * (self.command == "GET" and self.path.endswith("model.safetensors")))
        reply(self, *arguments)

    monkeypatch.setattr(Hub, "reply", slowly)
    assert "100%" in shown_on_a_terminal()
    assert shown_on_a_terminal() == ""
