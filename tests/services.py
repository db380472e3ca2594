"""Stand-ins for Colab, Kaggle and the Hub, which answer and fail as those services' own clients do.

A test module gets these fixtures with `pytest_plugins = ["tests.services"]`.
"""

import base64
import contextlib
import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _auth

from nbmem import places

TOKEN = "hf_not_a_real_token"


@pytest.fixture
def logged_out(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


class Colab:
    """`google.colab` in a kernel. It is its own `userdata`, `drive` and `errors`."""

    class Error(Exception): ...

    class SecretNotFoundError(Error): ...

    class NotebookAccessError(Exception): ...

    def __init__(self, folder):
        self.userdata = self.drive = self
        self.secrets, self.grants_access, self.questions, self.flushes = {}, True, 0, 0
        self.table, self.cloud = folder / "mounts", folder / "cloud"
        (self.cloud / "MyDrive").mkdir(parents=True)
        self.table.write_text("overlay / overlay rw 0 0\n")

    def get(self, key):
        self.questions += 1
        if key not in self.secrets:
            raise self.SecretNotFoundError(key)
        if not self.grants_access:
            raise self.NotebookAccessError(key)
        return self.secrets[key]

    def mount(self, mountpoint):
        if not self.grants_access:
            raise self.Error("consent was refused")
        if any(Path(mountpoint).glob("*")):
            raise ValueError("there are files at the mountpoint")
        shutil.copytree(self.cloud, mountpoint, dirs_exist_ok=True)
        self.table.write_text(f"drive {mountpoint} fuse.drive rw 0 0\n")

    def flush_and_unmount(self):
        """With nothing mounted it does nothing, and does not fail."""
        if "fuse.drive" in (mounted := self.table.read_text()):
            shutil.rmtree(self.cloud)
            shutil.move(mounted.split()[1], self.cloud)
            self.table.write_text("")
            self.flushes += 1


@pytest.fixture
def colab(tmp_path, monkeypatch, logged_out):
    colab = Colab(tmp_path / "colab")
    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    for name in ("google.colab", "google.colab.errors"):
        monkeypatch.setitem(sys.modules, name, colab)
    monkeypatch.setattr(places, "MOUNT_TABLE", colab.table)
    monkeypatch.setattr(places, "DRIVE", tmp_path / "colab/drive")
    monkeypatch.setattr(_auth, "is_google_colab", lambda: True)  # With its memory of the first answer.
    monkeypatch.setattr(_auth, "_IS_GOOGLE_COLAB_CHECKED", False)
    monkeypatch.setattr(_auth, "_GOOGLE_COLAB_SECRET", None)
    return colab


@pytest.fixture
def kaggle(tmp_path, monkeypatch, logged_out):
    """Its secrets. The image has Colab's variable and package too."""
    secrets = {}

    class BackendError(Exception): ...

    class UserSecretsClient:
        def get_secret(self, label):
            if label not in secrets:
                raise BackendError("no such secret is attached")
            return secrets[label]

    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(__spec__=ModuleSpec("google.colab", None)))
    monkeypatch.setitem(sys.modules, "kaggle_secrets", SimpleNamespace(UserSecretsClient=UserSecretsClient))
    monkeypatch.setattr(places, "KAGGLE_WORKING", tmp_path / "working")
    monkeypatch.setattr(places, "KAGGLE_INPUT", tmp_path / "input")
    return secrets


class Repository:
    """One that can be written to. `history` has the files of each commit, and the last are the current ones."""

    def __init__(self, private):
        self.private, self.history, self.commits = private, [{".gitattributes": b""}], 0

    @property
    def sha(self):
        return f"{self.commits:040x}"

    def add_commit(self, history):
        self.history, self.commits = history, self.commits + 1


class _HubRequest(BaseHTTPRequestHandler):
    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if hashlib.sha256(content).hexdigest() == self.path[1:]:  # Or the sender was killed.
            self.server.blobs[self.path[1:]] = content
        self.answer({})

    def do_POST(self):
        """Weights go through LFS, and the rest with the commit."""
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append((self.command, self.path))
        if hub.refusal or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Refused"}, hub.refusal[0] if hub.refusal else 401)
        name, asked = "/".join(self.path.split("/")[3:5]), [*map(json.loads, body.splitlines()), {}]
        if self.path.endswith("/create"):
            name = f"{asked[0]['organization']}/{asked[0]['name']}"
            is_private = asked[0].get("private") or asked[0].get("visibility") == "private"
            hub.repositories.setdefault(name, Repository(is_private))
        elif "/commit/" in self.path:
            files = dict((repository := hub.repositories[name]).history[-1])
            if asked[0]["value"].get("parentCommit", repository.sha) != repository.sha:
                return self.answer({"error": "A commit has happened since"}, 412)
            for kind, file in ((line["key"], line["value"]) for line in asked[1:-1]):
                if kind == "deletedFile":
                    del files[file["path"]]
                else:
                    files[file["path"]] = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            repository.add_commit([*repository.history, files])
            return self.answer({"commitUrl": f"{hub.address}/{name}/commit/1", "commitOid": repository.sha})
        elif "/super-squash/" in self.path:
            hub.repositories[name].add_commit(hub.repositories[name].history[-1:])
        elif "/preupload/" in self.path:
            modes = {one["path"]: "lfs" if "safetensors" in one["path"] else "regular" for one in asked[0]["files"]}
            return self.answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        wanted = asked[0].get("objects", [])
        objects = [one | {"actions": {"upload": {"href": f"{hub.address}/{one['oid']}"}}} for one in wanted]
        return self.answer({"url": f"{hub.address}/{name}", "objects": objects})

    def answer(self, values, status=200, **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body := json.dumps(values).encode())}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def describe(self, name):
        if self.server.refusal:
            return self.answer({"error": "Refused"}, self.server.refusal[0])
        if not (repository := self.server.repositories.get(name)) or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Not found"}, 404, X_Error_Code="RepoNotFound")
        siblings = [{"rfilename": name} for name in repository.history[-1]]
        return self.answer({"id": name, "private": repository.private, "sha": repository.sha, "siblings": siblings})

    def do_HEAD(self):
        hub, (hub_id, _, name) = self.server, self.path[1:].partition("/resolve/")
        file = Path(hub.models.get(hub_id, ""), name.partition("/")[2])
        hub.requests.append((self.command, file.name))
        status, headers, content = 200, {}, b""
        if hub.refusal:
            status, headers = hub.refusal
        elif hub_id in hub.repositories and self.headers["Authorization"] == f"Bearer {TOKEN}":
            content = hub.repositories[hub_id].history[-1][name.partition("/")[2]]
            headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": hub.repositories[hub_id].sha}
        elif hub_id not in hub.models:
            status, headers = 404 if self.headers["Authorization"] else 401, {"X-Error-Code": "RepoNotFound"}
        elif hub.gate and self.headers["Authorization"] != f"Bearer {hub.gate}":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif not file.is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        else:
            content = file.read_bytes()
            headers = {"ETag": hashlib.sha256(content).hexdigest()}
        self.send_response(status)
        for key, value in ({"X-Repo-Commit": "0" * 40, "Content-Length": len(content)} | headers).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            self.describe("/".join(self.path.partition("?")[0].split("/")[3:5]))
            return
        content = self.do_HEAD()
        self.server.before_sending()
        self.wfile.write(content)

    def log_message(self, *_): ...


@contextlib.contextmanager
def serving_hub(cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _HubRequest) as hub:
        hub.models, hub.requests, hub.gate, hub.refusal, hub.before_sending = {}, [], None, None, lambda: None
        hub.repositories, hub.blobs, hub.cache, hub.address = {}, {}, cache, f"http://127.0.0.1:{hub.server_port}"
        switches = {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_XET": True, "HF_HUB_CACHE": str(cache)}
        for name, value in (switches | {"HF_ENDPOINT": hub.address, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        patched = {"ENDPOINT": hub.address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (patched | switches).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch, logged_out):
    """A Hub on loopback and an empty `cache`, for child processes too. `models` maps its ids to folders.

    `gate` is the one token that it lets in there, and `refusal` a status and headers with which it answers everything.
    `TOKEN` may make `repositories`, and write to them.
    """
    with serving_hub(tmp_path / "hub", monkeypatch) as hub:
        yield hub
