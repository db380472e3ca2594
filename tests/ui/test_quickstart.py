import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

REPOSITORY = Path(__file__).parents[2]
QUICKSTART = REPOSITORY / "notebooks/01_quickstart.ipynb"


def run_set_up(folder):
    """In a Python that has the dependencies, but not nbmem."""
    cell = next(
        one for one in json.loads(QUICKSTART.read_bytes())["cells"] if "setup" in one["metadata"].get("tags", ())
    )
    environment = os.environ | {"PYTHONPATH": str(Path(nbformat.__file__).parents[1])}
    command = [sys.executable, "-S", "-c", "".join(cell["source"])]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_is_valid_holds_no_output_and_asks_for_a_t4():
    notebook = nbformat.read(QUICKSTART, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert notebook.metadata.colab.gpuType == "T4"


@pytest.mark.parametrize("models", ["twin", pytest.param("real", marks=pytest.mark.slow)])
def test_it_survives_run_all(models, twin, tmp_path, monkeypatch):
    notebook = nbformat.read(QUICKSTART, as_version=4)
    if models == "twin":
        model = repr(twin("whisper").model)
        for cell in notebook.cells:
            cell.source = cell.source.replace('"whisper-large-v3"', model)
            if "data" in cell.metadata.get("tags", ()):
                cell.source += f"\nrecipe = recipe.replace(model={model}, steps=2, validation_data=None)"
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    nbclient.execute(notebook, cwd=tmp_path, timeout=None)

    outputs = [[one.get("data", {}) for one in cell.outputs] for cell in notebook.cells if cell.cell_type == "code"]
    _, _, panel, training, estimate, resuming, samples, pipeline = outputs
    for shown in (panel, training, resuming):
        assert sum("application/vnd.jupyter.widget-view+json" in one for one in shown) == 1
    assert "It fits a free Colab T4" in estimate[-1]["text/html"]
    assert samples[-1]["text/html"].count("<audio") == 3
    assert ("'text'" if models == "twin" else "one") in pipeline[-1]["text/plain"]


def test_set_up_finds_the_checkout_above_it():
    assert "will train on" in run_set_up(QUICKSTART.parent).stdout


def test_set_up_is_not_fooled_by_a_bare_folder(tmp_path):
    if 'SOURCE_URL = \\"\\"' not in QUICKSTART.read_text():
        pytest.skip("the notebook is stamped, so it would install from the network")
    (tmp_path / "nbmem").mkdir()
    assert "upload the nbmem-*.whl" in run_set_up(tmp_path).stderr
