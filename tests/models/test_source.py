"""Downloads, by the real huggingface_hub from a Hub on loopback."""

import subprocess
import sys
import threading
import time

import psutil
import pytest

from nbmem import InputError
from nbmem.models.source import Source

pytest_plugins = ["tests.services"]


def model():
    return Source("owner/model", "owner/model")


@pytest.fixture(autouse=True)
def published(hub, tmp_path):
    folder = tmp_path / "published"
    folder.mkdir()
    (folder / "config.json").write_text('{"width": 8}')
    (folder / "model.safetensors").write_bytes(b"weights")
    hub.models["owner/model"] = folder


def test_a_secret_that_is_added_as_the_message_says_opens_the_gate(hub, colab):
    hub.gate = "hf_read"
    with pytest.raises(InputError, match=r"owner/model is gated.*secret called HF_TOKEN"):
        model().config("config.json")
    colab.secrets["HF_TOKEN"] = "hf_read"
    assert model().config("config.json") == {"width": 8} and model().config("absent.json") == {}


@pytest.mark.parametrize(
    ("status", "message", "cure"),
    [
        (401, "Invalid credentials in Authorization header", "Your token is not valid"),
        (403, "This token may not read gated repositories", "fine-grained"),
        (429, "Too many requests from this address", "Wait a few minutes"),
        (503, "Down for maintenance", "Try again later"),
    ],
)
def test_a_refusal_is_passed_on_in_the_hubs_words(hub, monkeypatch, status, message, cure):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # Between its retries.
    token = "hf_private"
    monkeypatch.setenv("HF_TOKEN", token)
    hub.refusal = status, {"X-Error-Message": message}
    with pytest.raises(InputError, match=f"answered {status}, “{message}”.*{cure}") as raised:
        model().fetch("config.json")
    assert not any(word in str(raised.value) for word in (token, "connection", "name"))


@pytest.mark.parametrize("token", ["", "hf_private"])
def test_a_wrong_name_is_called_one(monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=r"no such model. Check the name"):
        Source("owner/typo", "owner/typo").fetch("config.json")


def test_weights_come_by_a_process_of_their_own_and_only_once(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)  # In this process.
    source = Source("owner/model", "owner/model", downloads=tmp_path / "downloads")
    hub.gate = "hf_read"
    with pytest.raises(InputError, match="is gated"):
        source.weight_files("model.safetensors")
    monkeypatch.setenv("HF_TOKEN", "hf_read")
    for _ in range(2):
        (file,) = source.weight_files("model.safetensors")
        assert file.read_bytes() == b"weights" and file.is_relative_to(source.downloads)
    assert hub.requests.count(("GET", "model.safetensors")) == 1


def test_a_download_does_not_outlive_its_worker(hub, monkeypatch):
    began, ended = threading.Event(), threading.Event()
    hub.before_sending = lambda: (began.set(), ended.wait())
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1000")
    code = "from nbmem.models.source import Source; Source('m', 'owner/model').fetch('model.safetensors')"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        assert began.wait(120)
        (download,) = psutil.Process(worker.pid).children()
        worker.kill()
    try:
        deadline = time.monotonic() + 60  # Only a failure waits this long.
        while download.is_running() and download.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
    finally:
        ended.set()


@pytest.mark.parametrize("file", ["config.json", "config.yaml"])
def test_a_config_nested_without_end_is_called_damaged(tmp_path, file):
    (tmp_path / file).write_text("[" * 2000)
    with pytest.raises(InputError, match="is damaged"):
        Source("mine", folder=tmp_path).config(file)
