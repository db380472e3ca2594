"""An export format is one file."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from nbmem import InputError
from nbmem.training import formats
from nbmem.worker import jobs

NPZ = """
from nbmem.training.formats import ExportFormat


def write(file, family, weights):
    import numpy as np

    with file.open("wb") as stream:
        np.savez(stream, **{name: weights.read(name).float().numpy() for name in weights.names})


FORMAT = ExportFormat(name="npz", help="Every tensor, for NumPy.", write=write, suffix=".npz", families=("language",))
"""


@pytest.fixture
def with_npz(tmp_path, monkeypatch):
    (tmp_path / "npz.py").write_text(NPZ)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    formats.all_formats.cache_clear()
    yield
    formats.all_formats.cache_clear()
    sys.modules.pop(f"{formats.__name__}.npz", None)


def test_a_new_file_is_a_new_format_for_its_families(with_npz, tiny, train_here):
    run = train_here(tiny("language").replace(lora=2, steps=1, sample_share=0))
    assert jobs.export(run.folder, None, "last", "npz") == str(run.folder / "npz.npz")
    np.testing.assert_equal(dict(np.load(run.folder / "npz.npz")), load_file(run.model / "model.safetensors"))
    assert formats.formats_of("language").keys() - formats.formats_of("whisper").keys() >= {"npz"}
    with pytest.raises(InputError, match=r"cannot be exported as npy\. Did you mean npz"):
        jobs.export(run.folder, None, "last", "npy")


def test_the_formats_are_listed_without_torch():
    script = "import sys; from nbmem.training.formats import all_formats; print(*all_formats(), 'torch' in sys.modules)"
    *names, has_torch = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"model", "trained", "delta", "lora"} <= set(names) and has_torch == "False"
