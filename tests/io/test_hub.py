"""Fetching models from a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, file_download

import recurra
from recurra.errors import InputError
from tests.io import official
from tests.io.models import build


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves someone/model, whose revisions are the folders in `server.revisions`."""

    def do_GET(self):
        hashes = {name: digest(name.encode()) for name in self.server.revisions}
        commits = {hashes[name]: folder for name, folder in self.server.revisions.items()}
        hashes |= {commit: commit for commit in commits}  # A revision is a name or a commit.
        match [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]:
            case ["api", "models", "someone", "model", "tree", revision]:
                folder = commits[hashes[revision]]
                names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
                self.reply(json.dumps([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names]).encode())
            case ["api", "models", "someone", "model", *rest]:
                revision = rest[-1] if rest else "main"
                if revision in hashes:
                    self.reply(json.dumps({"id": "someone/model", "sha": hashes[revision]}).encode())
                else:
                    self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
            case ["someone", "model", "resolve", commit, name]:
                self.server.fetched.add(name)
                content = (commits[commit] / name).read_bytes()
                self.reply(content, 200, {"X-Repo-Commit": commit, "ETag": digest(content)}, self.server.hanging_up)
            case ["api", "models", "someone", "gated", *_]:
                self.reply(b"", 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Ask for access first."})
            case _:
                self.reply(b"", 401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=(), hanging_up=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and not hanging_up:
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.revisions, server.fetched, server.hanging_up = {"main": tmp_path / "main"}, set(), False
    server.revisions["main"].mkdir()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # The environment may set one too long for a socket.
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_revision_can_be_named_and_is_then_there_offline(hub, tmp_path, monkeypatch):
    hub.revisions["refs/pr/1"] = tmp_path / "other"
    recurra.save(build("gru"), hub.revisions["main"])
    recurra.save(build("lstm"), hub.revisions["refs/pr/1"])
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert type(recurra.load("someone/model")) is recurra.GRU
        assert type(recurra.load("someone/model", revision="refs/pr/1")) is recurra.LSTM
        assert type(recurra.load("someone/model@refs/pr/1")) is recurra.LSTM
    with pytest.raises(InputError, match="only a model on the hub has revisions"):
        recurra.load(tmp_path / "other", revision="main")


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (["pytorch_model.bin", "optimizer.pt"], "pytorch_model.bin"),
        (["model.safetensors", "pytorch_model.bin"], "model.safetensors"),
        (["last.ckpt", "earlier/first.ckpt"], "last.ckpt"),
    ],
)
def test_one_form_of_the_weights_is_fetched(hub, stored, wanted):
    theirs, folder = official.large_model(), hub.revisions["main"]
    (folder / "earlier").mkdir()
    (folder / "config.json").write_text('{"embedding_dim": 24}')
    for name in stored:
        official.write_weights(theirs.state_dict(), folder / name)
    torch.testing.assert_close(recurra.load("someone/model").head.weight, theirs.lm_head.weight)
    assert hub.fetched == {"config.json", wanted}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("someone/typo", "Repository Not Found"),
        ("someone/gated", "Ask for access first"),
        ("someone/model@typo", "Revision Not Found"),
        ("someone/model", "holds no saved model"),
    ],
)
def test_a_failure_keeps_its_cause_on_one_line(hub, source, cause):
    with pytest.raises(InputError, match=cause) as caught:
        recurra.load(source)
    assert "\n" not in str(caught.value)


def test_a_dropped_download_is_explained_and_can_be_repeated(hub, monkeypatch):
    recurra.save(build("gru"), hub.revisions["main"])
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    hub.hanging_up = True
    with pytest.raises(InputError, match=r"fetching it from the hub failed: .*closed connection"):
        recurra.load("someone/model")
    hub.hanging_up = False
    assert type(recurra.load("someone/model")) is recurra.GRU
