"""The tutorials, run as a newcomer runs them, and the ways in which nbmem reaches a notebook."""

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client.manager import run_kernel

import nbmem
from nbmem import cli
from nbmem.tutorials.packing import tutorials

REPOSITORY = Path(__file__).parents[2]
NOTEBOOKS = tutorials()
WIDGET = "application/vnd.jupyter.widget-view+json"
NO_NOISE = "The tiny model has nothing to show"


def tagged(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))


def shown(cell):
    """All of a cell's output, as one text."""
    return "".join(one.get("text") or one.data.get("text/html") or one.data["text/plain"] for one in cell.outputs)


@pytest.fixture
def run_all(tmp_path, monkeypatch, mirror):
    def run(name, edit=lambda notebook: None):
        notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
        edit(notebook)
        monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
        nbclient.execute(notebook, cwd=tmp_path, timeout=None)
        nbformat.write(notebook, tmp_path / "executed.ipynb")
        return notebook

    return run


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_is_valid_asks_for_a_t4_and_sets_up_alike(name):
    notebook, first = (nbformat.read(NOTEBOOKS[one], as_version=4) for one in (name, "quickstart"))
    nbformat.validate(notebook)
    assert notebook.metadata.colab.gpuType == "T4"
    assert (setup := tagged(notebook, "setup").source) == tagged(first, "setup").source
    assert len(setup.splitlines()) <= 20 and 'MY_DATA = ""' in tagged(notebook, "data").source
    assert f"notebooks/{NOTEBOOKS[name].name}" in (REPOSITORY / "README.md").read_text()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_shows_a_real_run_without_a_kernel(name):
    text = NOTEBOOKS[name].read_text()
    notebook = nbformat.reads(text, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if "outputs" in cell]
    assert counts == list(range(1, len(counts) + 1)) and len(text.encode()) <= 500_000
    assert "will train on this machine's" in shown(tagged(notebook, "setup"))
    assert shown(tagged(notebook, "train")).count("data:image/png") >= 2 and WIDGET not in text
    assert not re.search(r"[\s>'](/tmp|/home|/root|/work)/", text)


def shrink(notebook, model):
    tagged(notebook, "data").source += f"\nrecipe = recipe.replace(model={model!r}, steps=2, max_hours=None)"
    tagged(notebook, "forecast").source = tagged(notebook, "forecast").source.replace('"whisper-large-v3"', repr(model))


def see_the_quickstart_through(notebook):
    for tag in ("panel", "train"):
        assert sum(WIDGET in one.get("data", {}) for one in tagged(notebook, tag).outputs) == 1
    assert "<audio" in shown(tagged(notebook, "train")) and "prediction" in shown(tagged(notebook, "use"))
    assert "It fits a free Colab T4" in shown(tagged(notebook, "forecast"))
    assert "The result is in" in shown(tagged(notebook, "keep"))
    assert "word error rate" in shown(tagged(notebook, "verdict"))


def test_the_quickstart_survives_run_all(tiny, run_all):
    see_the_quickstart_through(run_all("quickstart", lambda notebook: shrink(notebook, tiny("whisper").model)))


@pytest.mark.slow
def test_the_memory_tutorial_survives_run_all(run_all):
    notebook = run_all("memory")
    forecasts = [float(size) for size in re.findall(r"<b>([\d.]+) GiB</b>", shown(tagged(notebook, "forecasts")))]
    assert len(forecasts) == 7 and forecasts == sorted(forecasts, reverse=True) and forecasts[-1] < 14 < forecasts[0]
    assert shown(tagged(notebook, "measured")).count(">measured<") == 7
    assert "Out of memory" in shown(tagged(notebook, "hungry"))
    assert "is better than the base" in shown(tagged(notebook, "train"))
    assert "checkpointing=" in shown(tagged(notebook, "reasons")) and "<audio" in shown(tagged(notebook, "use"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "result"),
    [
        *((name, NO_NOISE) for name in ("wenet", "f5-tts", "two-gpus", "stable-video-diffusion")),
        *((name, NO_NOISE) for name in ("hunyuandit", "flux", "video")),
        ("pictures", "<img"),
        ("whisper", "<audio"),
        ("your-own-model", "After training: The Mill is a"),
        ("language", "name["),
        ("documents", "<img"),
        ("tool-calls", "save_restaurant"),
        ("preferences", "Describe this restaurant"),
    ],
)
def test_every_other_tutorial_survives_run_all(run_all, name, result):
    notebook = run_all(name)
    assert result in shown(tagged(notebook, "use"))
    assert not any(
        "It does not fit" in shown(cell) for cell in notebook.cells if name != "your-own-model" and "outputs" in cell
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"), [*(("pictures", one) for one in ("sd-1.5", "flux.2-klein-4b", "z-image")), ("video", "svd-xt")]
)
def test_every_other_choice_of_model_fits_and_survives_run_all(run_all, name, model):
    def choose(notebook):
        cell = tagged(notebook, "data")
        cell.source = re.sub('MODEL = "[^"]*"', f'MODEL = "{model}"', cell.source)

    forecast = shown(tagged(run_all(name, choose), "forecast"))
    assert f"Forecast for {model}" in forecast and "It fits a free Colab T4" in forecast


def next_reply(kernel, timeout_s):
    """A kernel that was slow to start has been asked for its info more than once."""
    while (message := kernel.get_shell_msg(timeout=timeout_s))["msg_type"] != "execute_reply":
        pass
    return message["content"]


def test_the_stop_button_ends_run_all_and_leaves_a_stopped_run(tiny, tmp_path):
    """Run all sends every cell at once. With NBMEM_COLAB_KERNEL, this is Colab's kernel."""
    tiny("whisper").replace(steps=10**6, warmup_steps=0).save(tmp_path / "endless.yaml")
    cells = [
        "import nbmem; run = nbmem.train(nbmem.Recipe.load('endless.yaml'), 'run'); same_cell = run.status",
        "run = nbmem.resume(run.folder)",
        "open('later', 'w')",
    ]
    paths = os.pathsep.join(filter(None, [os.environ.get("NBMEM_COLAB_KERNEL"), str(REPOSITORY)]))
    environment = os.environ | {"PYTHONPATH": paths, "IPYTHONDIR": str(tmp_path / "ipython")}
    with run_kernel(cwd=tmp_path, env=environment) as kernel:
        for cell in cells:
            kernel.execute(cell)
        while not ((tmp_path / "run/events.jsonl").exists() and nbmem.Run(tmp_path / "run").steps):
            with pytest.raises(queue.Empty):
                print(next_reply(kernel, 0.2))
        kernel.parent.interrupt_kernel()
        replies = [next_reply(kernel, 300) for _ in cells]
        assert [reply["status"] for reply in replies] == ["error", "aborted", "aborted"]
        assert replies[0]["traceback"] == ["You pressed stop, so any cells that were waiting have not been run."]
        afterwards = kernel.execute("assert same_cell == run.status == 'stopped'", reply=True, timeout=300)
        assert afterwards["content"]["status"] == "ok"
    run = nbmem.Run(tmp_path / "run")
    assert (run.status, run.history.saved_step) == ("stopped", run.steps) and not (tmp_path / "later").exists()


def run_set_up(folder):
    """In a Python that has the dependencies, but not nbmem."""
    source = tagged(nbformat.read(NOTEBOOKS["quickstart"], as_version=4), "setup").source
    source = re.sub('SOURCE_URL = ".*"', 'SOURCE_URL = ""', source)
    environment = os.environ | {"PYTHONPATH": str(Path(nbformat.__file__).parents[1])}
    command = [sys.executable, "-S", "-c", source]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_set_up_finds_the_checkout_above_it():
    assert "will train on" in run_set_up(REPOSITORY / "notebooks").stdout


def test_set_up_is_not_fooled_by_a_bare_folder(tmp_path):
    (tmp_path / "nbmem").mkdir()
    assert "upload the nbmem-*.whl" in run_set_up(tmp_path).stderr


def test_one_command_stamps_every_badge_and_cell(tmp_path):
    shutil.copytree(REPOSITORY / "notebooks", tmp_path / "notebooks")
    shutil.copy(REPOSITORY / "README.md", tmp_path)
    for owner in ("first", "second"):
        subprocess.run(
            [sys.executable, tmp_path / "notebooks/stamp.py", f"https://github.com/{owner}/repo.git"], check=True
        )
    for path in tmp_path.glob("notebooks/*.ipynb"):
        notebook, link = nbformat.read(path, as_version=4), f"/github/second/repo/blob/main/notebooks/{path.name})"
        assert notebook.cells[0].source.count(link) == (tmp_path / "README.md").read_text().count(link) == 1
        assert 'SOURCE_URL = "https://github.com/second/repo@main"' in tagged(notebook, "setup").source
        assert "first/repo" not in path.read_text()


def bare_python(folder):
    """An environment with every dependency, and without nbmem."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for one in Path(sysconfig.get_path("purelib")).iterdir():
        if "nbmem" not in one.name:
            (packages / one.name).symlink_to(one)
    python = folder / "bin/python"
    assert subprocess.run([python, "-I", "-c", "import nbmem"], capture_output=True).returncode
    return python


def run_with(python, path, monkeypatch):
    (kernel := path.parent / "jupyter/kernels/python3").mkdir(parents=True)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "bare", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(path.parent / "jupyter"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    nbformat.validate(notebook := nbformat.read(path, as_version=4))
    return nbclient.execute(notebook, cwd=path.parent, timeout=None)


@pytest.mark.slow
def test_a_self_contained_notebook_runs_where_there_is_no_nbmem(tmp_path, monkeypatch, mirror):
    assert cli.main(["notebook", "wenet", "--out", str(tmp_path / "wenet.ipynb")]) == 0
    assert cli.main(["notebook", "wenet", "--out", str(tmp_path / "wenet.ipynb")]) == 2
    notebook = run_with(bare_python(tmp_path / "env"), tmp_path / "wenet.ipynb", monkeypatch)
    assert "The result is in" in shown(tagged(notebook, "keep")) and list(tmp_path.glob("env/lib/*/*/nbmem"))
    subprocess.run([tmp_path / "env/bin/nbmem", "notebook", "flux", "--out", "flux.ipynb"], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_quickstart_outside_the_checkout(source, tmp_path, monkeypatch, mirror):
    """The notebook's own set-up cell installs it."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python, text = bare_python(tmp_path / "env"), NOTEBOOKS["quickstart"].read_text()
    if source == "wheel":
        target = f"git+{REPOSITORY.as_uri()}"
        subprocess.run([python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, target], check=True)
    notebook = nbformat.reads(text, as_version=4)
    setup, address = tagged(notebook, "setup"), REPOSITORY.as_uri() * (source == "git")
    setup.source = re.sub('SOURCE_URL = ".*"', f'SOURCE_URL = "{address}"', setup.source)
    nbformat.write(notebook, tmp_path / "quickstart.ipynb")
    see_the_quickstart_through(run_with(python, tmp_path / "quickstart.ipynb", monkeypatch))
    run = nbmem.Run(tmp_path / "runs/whisper-tiny")
    assert run.after["wer"] < 0.2 < run.before["wer"] and list(tmp_path.glob("env/lib/*/*/nbmem"))
    subprocess.run([tmp_path / "env/bin/nbmem", "notebook", "flux", "--out", "flux.ipynb"], cwd=tmp_path, check=True)
