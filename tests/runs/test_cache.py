"""`nbmem cache` frees what no run uses, and nothing else."""

import json
import shutil

from nbmem import cli
from nbmem.api import launch
from nbmem.runs import cache
from nbmem.runs.folder import RunFolder


def test_an_unfinished_run_keeps_what_it_reads(small, start, tmp_path, monkeypatch, capsys):
    def command(*flags):
        capsys.readouterr()
        assert cli.main(["cache", *flags]) == 0
        return capsys.readouterr().out

    def kinds():
        return sorted(
            entry["kind"] for entry in json.loads(command("--json"))["entries"] if entry["kind"] != "listings"
        )

    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    recipe = small.replace(data=shutil.make_archive(tmp_path / "clips", "zip", small.data), train="decoder")
    finished = start(recipe.replace(precision="bf16-mixed"), tmp_path / "finished")
    stopped = start(recipe, tmp_path / "stopped", stop_after=1)
    (tmp_path / "cache/notes.txt").write_text("mine")
    assert kinds() == ["data", "encoded", "encoded"]
    assert f"in use by {stopped.folder}" in (text := command()) and str(finished.folder) not in text

    with launch.begin(recipe, RunFolder(tmp_path / "starting")):
        assert cache.prune() == []
    assert json.loads(command("--prune", "--json"))["freed_bytes"] > 0 and kinds() == ["data", "encoded"]
    assert start(None, stopped.folder).status == "finished"
    assert (stopped.folder / "events.jsonl").read_text().count('"Encoding the data"') == 1
    assert "Freed" in command("--prune") and kinds() == [] and (tmp_path / "cache/notes.txt").exists()


def test_a_run_that_works_in_the_cache_stays_until_it_is_safe_elsewhere(small, start, tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    shutil.rmtree(start(small.replace(backup=tmp_path / "copy"), tmp_path / "gone", stop_after=1).folder)
    run = start(None, tmp_path / "copy", stop_after=2)
    cache.prune()
    assert run.folder.is_relative_to(tmp_path / "cache") and run.steps == 2
    start(None, tmp_path / "copy")
    assert run.folder in [entry.path for entry in cache.prune()] and (tmp_path / "copy/model").exists()
