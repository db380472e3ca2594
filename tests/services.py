"""Stand-ins for Colab, Kaggle and the Hub, which answer and fail as those services' own clients do.

A test module gets these fixtures with `pytest_plugins = ["tests.services"]`.
"""

import base64
import contextlib
import hashlib
import json
import math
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
FULL_QUOTA = "Private repository storage limit reached, please upgrade your plan"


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
        self.secrets = {}
        self.grants_access = True
        self.questions = 0  # How often a secret was asked for.
        self.flushes = 0
        self.table = folder / "mounts"  # Stands in for /proc/mounts.
        self.cloud = folder / "cloud"  # What Drive has uploaded.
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
        mounted = self.table.read_text()
        if "fuse.drive" in mounted:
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


def is_large(name):
    """Return whether the Hub stores this file in LFS, rather than in git itself."""
    return "safetensors" in name


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Repository:
    """A repository that can be written to."""

    def __init__(self, private):
        self.private = private
        self.history = [{".gitattributes": b""}]  # The files of each commit on the main branch. The last is the head.
        self.commits = 0
        self.tags = {}  # The files of each tag.
        self.large_files = {}  # The name and the size of each LFS file that is stored, by its SHA-256.
        self.squashed_bytes = 0  # Of the LFS files that a squash has dropped. They count for another 36 hours.

    @property
    def sha(self):
        return f"{self.commits:040x}"

    @property
    def used_bytes(self):
        return self.squashed_bytes + sum(size for _, size in self.large_files.values())

    def add_commit(self, history):
        self.history = history
        self.commits += 1
        for name, content in history[-1].items():
            if is_large(name):
                self.large_files.setdefault(sha256(content), (name, len(content)))

    def put(self, files):
        """Commit these files, as the user might on the Hub's own page. None deletes a file."""
        merged = self.history[-1] | files
        self.add_commit([*self.history, {name: content for name, content in merged.items() if content is not None}])

    def squash(self):
        self.add_commit(self.history[-1:])
        live = {sha256(content) for files in (self.history[-1], *self.tags.values()) for content in files.values()}
        for digest in self.large_files.keys() - live:
            _, size = self.large_files.pop(digest)
            self.squashed_bytes += size

    def delete_permanently(self, digests):
        """Delete LFS files even if they are live, and take them out of every commit."""
        for digest in digests:
            del self.large_files[digest]
        for files in (*self.history, *self.tags.values()):
            for name in [name for name, content in files.items() if sha256(content) in digests]:
                del files[name]
        self.commits += 1


class _HubRequest(BaseHTTPRequestHandler):
    """Answers the requests that huggingface_hub makes. `self.server` holds the Hub's state."""

    @property
    def has_token(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def answer(self, values, status=200, **headers):
        body = json.dumps(values).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        for key, value in headers.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...

    # Writing.

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if sha256(content) == self.path[1:]:  # Otherwise the sender was killed.
            self.server.blobs[self.path[1:]] = content
        self.answer({})

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        lines = [json.loads(line) for line in body.splitlines()]
        name = "/".join(self.path.split("/")[3:5])  # Most paths are /api/models/OWNER/NAME/ACTION.
        hub.requests.append((self.command, self.path))
        if hub.refusal:
            self.answer({"error": "Refused"}, hub.refusal[0])
        elif not self.has_token:
            self.answer({"error": "Refused"}, 401)
        elif self.path.endswith("/create"):
            self.create(lines[0])
        elif "/preupload/" in self.path:
            self.choose_upload_modes(lines[0]["files"])
        elif self.path.endswith("/objects/batch"):
            self.offer_uploads(self.path[1:].partition(".git/")[0], lines[0]["objects"])
        elif "/commit/" in self.path:
            self.commit(name, lines[0]["value"], lines[1:])
        elif "/super-squash/" in self.path:
            hub.repositories[name].squash()
            self.answer({})
        elif self.path.endswith("/lfs-files/batch"):
            hub.repositories[name].delete_permanently(lines[0]["deletions"]["sha"])
            self.answer({})
        else:
            self.answer({})

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        is_private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, Repository(is_private))
        self.answer({"url": f"{self.server.address}/{name}"})

    def choose_upload_modes(self, files):
        modes = {file["path"]: "lfs" if is_large(file["path"]) else "regular" for file in files}
        self.answer({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in modes]})

    def offer_uploads(self, name, objects):
        hub = self.server
        hub.before_upload()
        if hub.quota_status == 403 and self.is_over_quota(name, {one["oid"]: one["size"] for one in objects}):
            self.answer({"error": FULL_QUOTA}, 403)
            return
        offers = [one | {"actions": {"upload": {"href": f"{hub.address}/{one['oid']}"}}} for one in objects]
        self.answer({"objects": offers})

    def is_over_quota(self, name, sizes):
        """Return whether these LFS files exceed the quota, which all of an owner's repositories share."""
        hub = self.server
        owner = name.partition("/")[0]
        used_bytes = sum(one.used_bytes for key, one in hub.repositories.items() if key.startswith(f"{owner}/"))
        new_bytes = sum(size for digest, size in sizes.items() if digest not in hub.repositories[name].large_files)
        return new_bytes > 0 and used_bytes + new_bytes > hub.quota_bytes

    def commit(self, name, header, operations):
        hub = self.server
        repository = hub.repositories[name]
        if header.get("parentCommit", repository.sha) != repository.sha:
            self.answer({"error": "A commit has happened since"}, 412)
            return
        changes = {}
        for operation in operations:
            file = operation["value"]
            if operation["key"] == "deletedFile":
                changes[file["path"]] = None
            elif operation["key"] == "lfsFile":
                changes[file["path"]] = hub.blobs[file["oid"]]
            else:
                changes[file["path"]] = base64.b64decode(file["content"])
        large = [content for path, content in changes.items() if content and is_large(path)]
        if self.is_over_quota(name, {sha256(content): len(content) for content in large}):
            self.answer({"error": FULL_QUOTA}, 400)
            return
        repository.put(changes)
        self.answer({"commitUrl": f"{hub.address}/{name}/commit/1", "commitOid": repository.sha})

    # Reading.

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            owner, name, *rest = self.path.partition("?")[0].split("/")[3:]
            self.describe(f"{owner}/{name}", rest)
            return
        content = self.do_HEAD()
        self.server.before_sending()
        self.wfile.write(content)

    def describe(self, name, rest=()):
        """Answer /api/models/OWNER/NAME, or one of the listings under it. A tag's name serves as its commit."""
        repository = self.server.repositories.get(name)
        if self.server.refusal:
            self.answer({"error": "Refused"}, self.server.refusal[0])
        elif not repository or not self.has_token:
            self.answer({"error": "Not found"}, 404, X_Error_Code="RepoNotFound")
        elif "lfs-files" in rest:
            stored = repository.large_files.items()
            same = {"oid": "0" * 40, "pushedAt": "2026-01-01T00:00:00.000Z"}
            self.answer([same | {"fileOid": oid, "filename": path, "size": size} for oid, (path, size) in stored])
        elif "refs" in rest:
            main = {"name": "main", "ref": "refs/heads/main", "targetCommit": repository.sha}
            tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": tag} for tag in repository.tags]
            self.answer({"branches": [main], "tags": tags, "converts": [], "pullRequests": []})
        else:
            revision = rest[-1] if rest else None
            siblings = []
            for path, content in repository.tags.get(revision, repository.history[-1]).items():
                lfs = {"sha256": sha256(content), "size": len(content), "pointerSize": 134}
                siblings.append({"rfilename": path, "lfs": lfs} if is_large(path) else {"rfilename": path})
            self.answer({"id": name, "private": repository.private, "sha": repository.sha, "siblings": siblings})

    def do_HEAD(self):
        """Send the headers of OWNER/NAME/resolve/REVISION/FILE, and return its content."""
        hub_id, _, revision_and_name = self.path[1:].partition("/resolve/")
        _, _, name = revision_and_name.partition("/")
        self.server.requests.append((self.command, Path(name).name))
        status, headers, content = self.resolve(hub_id, name)
        self.send_response(status)
        for key, value in ({"X-Repo-Commit": "0" * 40, "Content-Length": len(content)} | headers).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def resolve(self, hub_id, name):
        """Return the status, the headers and the content for one file."""
        hub = self.server
        if hub.refusal:
            return *hub.refusal, b""
        if hub_id in hub.repositories and self.has_token:
            repository = hub.repositories[hub_id]
            content = repository.history[-1].get(name)
            if content is None:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repository.sha}, b""
            return 200, {"ETag": sha256(content), "X-Repo-Commit": repository.sha}, content
        if hub_id not in hub.models:
            return 404 if self.headers["Authorization"] else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if hub.gate and self.headers["Authorization"] != f"Bearer {hub.gate}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        file = Path(hub.models[hub_id], name)
        if not file.is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        content = file.read_bytes()
        return 200, {"ETag": sha256(content)}, content


class Hub(ThreadingHTTPServer):
    """A Hub on loopback. Tests steer it through these attributes."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _HubRequest)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache  # The folder that clients download into.
        self.requests = []  # The method and the path, or for a download the file's name.
        self.refusal = None  # A status and headers with which to answer everything.

        self.models = {}  # Read-only repositories: a folder for each OWNER/NAME.
        self.gate = None  # The one token that may read those.
        self.before_sending = lambda: None

        self.repositories = {}  # Those that `TOKEN` may make and write to.
        self.blobs = {}  # The content of every LFS upload, by its SHA-256.
        self.before_upload = lambda: None
        self.quota_bytes = math.inf  # For each owner.
        self.quota_status = 403  # A full quota refuses the upload with 403, or only the commit with 400.


@contextlib.contextmanager
def serving_hub(cache, monkeypatch):
    """Serve a `Hub`, and point this process and its children at it."""
    with Hub(cache) as hub:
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
    """A `Hub` with an empty cache."""
    with serving_hub(tmp_path / "hub", monkeypatch) as hub:
        yield hub
