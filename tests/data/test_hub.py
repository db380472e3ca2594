"""Datasets by id come from a stand-in for the hub, on this machine."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pyarrow.parquet
import pytest
from PIL import Image

from nbmem.data.audio import read_audio
from nbmem.data.images import read_images
from nbmem.data.source import DataSource
from nbmem.errors import InputError


@pytest.fixture
def digits(write_tone):
    datasets = pytest.importorskip("datasets")

    sounds = [{"bytes": write_tone("a.wav", seconds).read_bytes(), "path": None} for seconds in (1, 2)]
    table = pyarrow.table({"audio": sounds, "sentence": ["007", "NA"], "speaker_id": [1, 2], "filename": ["x", "y"]})
    return datasets.Dataset(table, fingerprint="digits").cast_column("audio", datasets.Audio())


def test_a_missing_folder_that_looks_like_an_id(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no folder or file at .*data/clips.*Hugging Face dataset"):
        read_audio("data/clips", min_s=0.1, max_s=30)


@pytest.mark.slow
def test_a_saved_dataset(tmp_path, digits):
    from datasets import DatasetDict

    DatasetDict(train=digits, test=digits.select([1])).save_to_disk(tmp_path / "saved")
    clips = read_audio(str(tmp_path / "saved"), min_s=0.1, max_s=30).examples
    assert [(clip.text, clip.duration_s, clip.speaker) for clip in clips] == [("007", 1, "1"), ("NA", 2, "2")]
    assert [clip.text for clip in read_audio(str(tmp_path / "saved/test"), min_s=0.1, max_s=30).examples] == ["NA"]
    for_validation = DataSource(str(tmp_path / "saved"), is_for_validation=True)
    assert [clip.text for clip in read_audio(for_validation, min_s=0.1, max_s=30).examples] == ["NA"]


@pytest.mark.slow
def test_no_column_of_a_dataset_is_lost(tmp_path, digits):
    import datasets

    digits.add_column("translation", ["null null sieben", "nicht da"]).save_to_disk(tmp_path / "translated")
    with pytest.raises(InputError, match="may change what a row means: translation"):
        read_audio(str(tmp_path / "translated"), min_s=0.1, max_s=30)
    with pytest.raises(InputError, match="needs pictures, and this is speech"):
        read_images(str(tmp_path / "translated"), captions=True)
    picture = Image.new("RGB", (8, 8))
    edits = datasets.Dataset.from_dict({"input_image": [picture], "edited_image": [picture], "prompt": ["bluer"]})
    edits.save_to_disk(tmp_path / "edits")
    with pytest.raises(InputError, match="before and after an edit"):
        read_images(str(tmp_path / "edits"), captions=True)


@pytest.mark.slow
def test_a_dataset_by_id(tmp_path, digits):
    digits.to_parquet(tmp_path / "long.parquet")
    digits.select([1]).to_parquet(tmp_path / "short.parquet")
    files = {f"{name}.parquet": (tmp_path / "long.parquet").read_bytes() for name in ("long", "unused", "huge")}
    files["short.parquet"] = (tmp_path / "short.parquet").read_bytes()
    configs = {"clean": {"train.100": "short", "train.360": "huge", "test": "unused"}, "en-US": {"train": "long"}}
    configs["chats"] = {"train": "chats"}
    chats = pyarrow.table({"question": ["2 + 5?"], "answer": ["007"]})
    pyarrow.parquet.write_table(chats, tmp_path / "chats.parquet")
    files["chats.parquet"] = (tmp_path / "chats.parquet").read_bytes()
    card = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": f"{file}.parquet"} for split, file in splits.items()],
        }
        for name, splits in configs.items()
    ]
    card[0]["default"] = True
    files["README.md"] = f"---\n{json.dumps({'configs': card})}\n---\n".encode()
    sizes = [{"rfilename": name, "size": 2**50 if "huge" in name else len(content)} for name, content in files.items()]
    fetched = set()
    entries = [{"type": "file", "path": name, "size": len(content), "oid": name} for name, content in files.items()]
    commit = "0" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "/resolve/" in path:
                body = files.get(name)
                fetched.add(name)
            elif "/tree/" in path or "/paths-info/" in path:
                body = json.dumps(entries).encode() if name in (commit, "main") else None
            else:
                body = json.dumps({"id": "ann/digits", "sha": commit, "siblings": sizes}).encode()
            self.send_response(200 if body else 404)
            headers = {
                "Content-Length": len(body or b""),
                "ETag": hashlib.sha256(body or b"").hexdigest(),
                "X-Repo-Commit": commit,
            }
            for header in (headers if body else headers | {"X-Error-Code": "EntryNotFound"}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if body and self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

    code = """
import datasets
from nbmem.data.audio import read_audio
from nbmem.data.chats import read_chats
datasets.config.USE_PARQUET_EXPORT = False
print(*(turn.text for turn in read_chats("ann/digits:chats").examples[0].turns))
for name in [":clean:train.100", ":train.100", ":en-US", ":clean:train.360", ""]:
    try:
        print(*(clip.text for clip in read_audio("ann/digits" + name, min_s=0, max_s=9).examples))
    except ValueError as error:
        print(error)
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
        try:
            printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True)
        finally:
            server.shutdown()
    chat, *read, too_large, unnamed = printed.splitlines()
    assert chat == "2 + 5? 007"
    assert read == ["NA", "NA", "007 NA"]
    assert "Name a smaller split" in too_large
    assert "has no split train. Name one of: train.100, train.360, test" in unnamed
    assert {name for name in fetched if name.endswith(".parquet")} == {"chats.parquet", "long.parquet", "short.parquet"}
