import functools
import os
from pathlib import Path

import pytest

import nbmem
from nbmem import hardware
from nbmem.api import launch
from nbmem.runs.folder import RunFolder
from tests import simulated_gpu

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models are too small to share, and idle threads spin.


@pytest.fixture(scope="session", autouse=True)
def a_cache_apart_from_the_users(tmp_path_factory):
    os.environ["NBMEM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def on_the_cpu_unless_marked(request, monkeypatch):
    """Without a GPU, tests/simulated_gpu/test_gpu_tests.py runs the marked ones in a process with a simulated one."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
        return
    import torch

    if not (torch.cuda.is_available() or "SIMULATED_GPU_FAULTS" in os.environ):
        pytest.skip("needs a GPU, or `python -m tests.simulated_gpu pytest -m gpu`")
    assert hardware.find("here").is_gpu
    yield
    if simulated_gpu.is_installed():
        assert simulated_gpu.faults() == []


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("whisper") is a recipe for that family's tiny model, with a little data."""
    from nbmem.models.family import write_tiny

    return functools.cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def train_here(tmp_path_factory):
    """As nbmem.train, but in this process, so that the libraries are imported only once."""
    from nbmem.worker.training import train

    def run(recipe, out=None, should_stop=lambda: False, force=False):
        folder = RunFolder(out or tmp_path_factory.mktemp("run"))
        with launch.begin(recipe, folder):
            folder.log("status", status=train(recipe, folder, hardware.find("here"), force, should_stop))
        return nbmem.Run(folder.path)

    return run


@pytest.fixture(scope="session")
def forecast_here():
    """forecast_here(recipe, "t4").estimate, in this process."""
    from nbmem.worker.jobs import forecast

    return lambda recipe, name="cpu": forecast(recipe, hardware.find(name))


@pytest.fixture(scope="session")
def mirror(shared, tmp_path_factory):
    """The tutorials fetch their data from this folder, which has files of the same sources under the same addresses."""
    from nbmem.public_data import DATASETS, MIRROR

    home = tmp_path_factory.mktemp("mirror")
    folders = {"digits": "fsdd/train", "voice": "ljspeech", "photos": "photos"}
    stand_ins = {"video": "videos/nasa_webb.mp4", "restaurants": "text/e2e/train.csv"}
    for name, published in DATASETS.items():
        for file in published.files:
            (link := home / published.place / file).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shared / "data" / (stand_ins.get(name) or f"{folders[name]}/{file}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(MIRROR, home.as_uri())
        yield
