"""A stand-in for the Hub whose repositories have commits, so that `main` can move.

A test module gets the fixture with `pytest_plugins = ["tests.models.moving_hub"]`.
"""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants


class MovingHub(ThreadingHTTPServer):
    def __init__(self, home, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Request)
        self.revisions = {}  # For each repository, the commit of each branch, tag and commit.
        self.files = {}  # For each commit, the content of each file.
        self.requests = []  # The method, the revision and the file of each.
        self._home = home
        self._monkeypatch = monkeypatch
        self._machines = 0
        self.move_to_another_machine()

    def push(self, hub_id, folder, tag=None):
        """Make the folder's files the repository's `main`, and return that commit."""
        commit = hashlib.sha1(f"{hub_id} {len(self.files)}".encode()).hexdigest()
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.files[commit] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        self.revisions.setdefault(hub_id, {}).update(dict.fromkeys(("main", commit, tag), commit))
        return commit

    def move_to_another_machine(self):
        """Start again with an empty cache of downloads."""
        self._machines += 1
        self.cache = self._home / f"hub-cache-{self._machines}"
        self._monkeypatch.setenv("HF_HUB_CACHE", str(self.cache))
        self._monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))


class _Request(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub_id, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.requests.append((self.command, revision, name))
        commit = hub.revisions.get(hub_id, {}).get(revision)
        if hub_id not in hub.revisions:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if not commit:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.files[commit]:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = hub.files[commit][name]
        return self.answer(200, {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}, content)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def log_message(self, *_): ...


@pytest.fixture
def moving_hub(tmp_path, monkeypatch):
    """The Hub on loopback. Weights are downloaded in this process, because a process for each takes a second."""
    with MovingHub(tmp_path, monkeypatch) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for switch in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.setattr(constants, switch, True)
        monkeypatch.setattr("nbmem.models.downloads.call_in_subprocess", lambda _, function, *given: function(*given))
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()
