"""`nbmem cache` frees what no run uses, and nothing else."""

import json
import os
import shutil
import time

import pytest

from nbmem import InputError, cli, places
from nbmem.api import launch
from nbmem.files import atomic_write, clone_or_copy
from nbmem.runs import cache
from nbmem.runs.folder import RunFolder
from nbmem.worker.trained import find_checkpoint
from tests.runs.conftest import RELEASED

SHORT_HASH = "0123456789abcd"
LONG_HASH = "0123456789abcdef" * 2


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def put(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def unpack(name):
    """Write an entry as the data readers do."""
    entry = places.cache_folder("data") / name
    with atomic_write(entry, shared=True) as partial:
        put(partial / "clips/1.txt", "one")
        put(partial / "clips/2.txt", "two")
    return entry


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_an_unfinished_run_keeps_what_it_reads(small, start, home, tmp_path, capsys):
    def command(*flags):
        capsys.readouterr()
        assert cli.main(["cache", *flags]) == 0
        return capsys.readouterr().out

    def kinds():
        return sorted(
            entry["kind"] for entry in json.loads(command("--json"))["entries"] if entry["kind"] != "listings"
        )

    recipe = small.replace(data=shutil.make_archive(tmp_path / "clips", "zip", small.data), train="decoder")
    finished = start(recipe.replace(precision="bf16-mixed"), tmp_path / "finished")
    stopped = start(recipe, tmp_path / "stopped", stop_after=1)
    (tmp_path / "cache/notes.txt").write_text("mine")
    assert kinds() == ["data", "encoded", "encoded"]
    text = command()
    assert f"in use by {stopped.folder}" in text and str(finished.folder) not in text

    with launch.begin(recipe, RunFolder(tmp_path / "starting")):
        assert cache.prune() == []
    assert json.loads(command("--prune", "--json"))["freed_bytes"] > 0 and kinds() == ["data", "encoded"]
    assert start(None, stopped.folder).status == "finished"
    assert (stopped.folder / "events.jsonl").read_text().count('"Encoding the data"') == 1
    assert "Freed" in command("--prune") and kinds() == [] and (tmp_path / "cache/notes.txt").exists()


def test_a_run_that_works_in_the_cache_stays_until_it_is_safe_elsewhere(small, start, home, tmp_path):
    copy = tmp_path / "copy"
    shutil.rmtree(start(small.replace(backup=copy), tmp_path / "gone", stop_after=1).folder)
    run = start(None, copy, stop_after=2)
    cache.prune()
    assert run.folder.is_relative_to(home) and run.steps == 2

    start(None, copy)
    copy.rename(tmp_path / "unplugged")
    assert run.folder not in [entry.path for entry in cache.prune()]
    (tmp_path / "unplugged").rename(copy)

    put(run.folder / "model/notes.txt")
    edited = put(run.folder / "model/config.json")
    os.utime(edited, (time.time() + 1, time.time() + 1))
    assert run.folder in [entry.path for entry in cache.prune()] and (copy / "model").exists()
    assert names_in(run.folder) == ["model/config.json", "model/notes.txt"]


def test_a_result_of_an_earlier_step_is_not_lost_to_a_backup_without_room_for_it(small, start, home, tmp_path):
    copy = tmp_path / "copy"
    shutil.rmtree(start(small.replace(backup=copy), tmp_path / "gone", stop_after=1).folder)
    run = start(None, copy)
    shutil.rmtree(copy / "saves/best", ignore_errors=True)
    for folder in (RunFolder(run.folder), RunFolder(copy)):  # What `patience` and a full backup would have logged.
        folder.log("result", step=1)
        folder.log("backup", **(run.backup | {"model": False}))

    assert run.folder not in [entry.path for entry in cache.prune()]
    with pytest.raises(InputError, match="The best checkpoint, of step 1, is not in"):
        find_checkpoint(RunFolder(copy), "result")
    assert find_checkpoint(RunFolder(copy), "last").step == run.steps


def test_a_project_that_is_used_as_the_cache_keeps_its_runs(small, start, home, tmp_path):
    run = start(small.replace(backup=tmp_path / "copy"), home / "runs/clips")
    before = names_in(run.folder)
    cache.prune()
    assert run.status == "finished" and names_in(run.folder) == before


def test_files_that_only_lie_in_the_caches_folders_stay(home):
    names = [f"{kind}/{name}" for kind in cache.KINDS for name in ("notes.txt", "mine/notes.txt", ".mine.partial")]
    names += [
        "hub/models--me--x/blobs/abc",
        "hub/me--run/backup.json",
        "drive/MyDrive/thesis.docx",
        "demo/train/1.wav",
        "samples/voices/step-000001.wav",
        f"data/{SHORT_HASH}/chats.jsonl",
        f"listings/{SHORT_HASH}.json",
        f"encoded/{LONG_HASH}/mine.safetensors",
        f"digests/{LONG_HASH * 2}",
    ]
    for name in names:
        put(home / name)
    assert cli.main(["cache", "--prune"]) == 0
    assert names_in(home) == sorted(names)
    assert cache.entries() == [] and home / "demo/train" in cache.unrecognized()


@pytest.mark.parametrize("change", ["added", "edited", "linked"])
def test_unpacked_data_that_the_user_has_changed_stays_complete(home, tmp_path, change):
    changed = unpack("changed")
    untouched = unpack("untouched")
    if change == "linked":
        (changed / "clips/more").symlink_to(put(tmp_path / "mine/thesis.docx").parent)
    else:
        put(changed / ("clips/3.txt" if change == "added" else "clips/2.txt"))
    assert [entry.path for entry in cache.prune()] == [untouched]
    assert not untouched.exists() and (changed / "clips/1.txt").exists()


def test_links_are_neither_followed_nor_removed(home, tmp_path):
    """A kind's own folder may be a link to a larger disk, and is then pruned of nbmem's files only."""
    output = put(tmp_path / f"mine/{LONG_HASH}.safetensors")
    thesis = put(tmp_path / "disk/thesis.docx")
    (home / f"encoded/{'f' * 32}").mkdir(parents=True)
    links = {
        "data": thesis.parent,
        "drive": tmp_path / "nowhere",
        f"encoded/{LONG_HASH}": output.parent,
        f"encoded/{'f' * 32}/{output.name}": output,
        "encoded/gone": tmp_path / "nowhere",
    }
    for name, target in links.items():
        (home / name).symlink_to(target)
    entry = unpack(SHORT_HASH)
    assert cli.main(["cache", "--prune"]) == 0
    assert not entry.exists() and output.exists() and thesis.exists()
    assert all((home / name).is_symlink() for name in links)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"folder": 3}', '{"folder": "/nowhere", "used": 7}'])
def test_a_damaged_record_of_use_stops_no_prune(home, text):
    record = put(home / f"uses/{SHORT_HASH}.json", text)
    entry = unpack(SHORT_HASH)
    assert cli.main(["cache", "--prune"]) == 0
    assert record.exists() and not entry.exists()


def test_encoder_outputs_of_an_earlier_release_are_freed_around_the_users_file(home):
    shutil.copytree(RELEASED / "cache", home)
    (entry,) = (home / "encoded").iterdir()
    put(entry / "notes.txt")
    assert [pruned.path for pruned in cache.prune()] == [entry]
    assert names_in(entry) == ["notes.txt"]


def test_what_a_killed_process_left_is_freed_once_nobody_can_be_writing_it(home):
    file = put(home / f"data/.{SHORT_HASH}.{LONG_HASH}.partial/1.wav")
    assert cache.prune() == []
    os.utime(file, (0, 0))
    assert len(cache.prune()) == 1 and not file.parent.exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_copy_is_never_a_link_and_never_written_through_one(tmp_path, link):
    source = put(tmp_path / "source", "source")
    base = put(tmp_path / "base", "base")
    link(base, tmp_path / "copy")
    clone_or_copy(source, tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "source"
    put(tmp_path / "copy", "changed")
    assert (source.read_text(), base.read_text()) == ("source", "base")
