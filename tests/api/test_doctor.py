"""doctor passes where all is well, fails where it is not, and what it measures reaches later forecasts."""

import dataclasses
import getpass
import importlib.metadata
import json
import platform
from pathlib import Path

import pytest
import torch

import nbmem
from nbmem import InputError, RunError, cli, hardware, libraries
from nbmem.api import client
from nbmem.forecast.trace import Tracer
from nbmem.memory import rates
from nbmem.techniques.updater import Updater
from nbmem.units import GIB, MIB
from nbmem.worker import doctor
from nbmem.worker.failures import describe_failure
from tests import simulated_gpu

ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def a_cache_of_its_own(tmp_path, monkeypatch):
    """Or the measured rates would reach other tests' forecasts."""
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def examine(tmp_path_factory):
    """One check, in this process."""
    folder = tmp_path_factory.mktemp("doctor")

    def run(check):
        here = hardware.find("here")
        measured = {"flops_32_per_s": 1e10} if simulated_gpu.is_installed() else {}  # It has a CPU's speed.
        return doctor.examine(dataclasses.replace(here, **measured), check, folder)

    return run


@pytest.fixture
def quick_doctor(examine, monkeypatch):
    """nbmem.doctor without a child process, with two techniques and short timings."""

    def ask(_, job, check, **__):
        try:
            return json.loads(json.dumps(examine(check), allow_nan=False))
        except Exception as error:
            raise RunError(describe_failure(error)["error"]) from None

    monkeypatch.setattr(client.Worker, "ask", ask)
    monkeypatch.setattr(doctor, "CHECKS", {name: doctor.CHECKS[name] for name in ("plain fp32", "8-bit AdamW")})
    monkeypatch.setattr(doctor, "STEPS", 2)
    monkeypatch.setattr(rates, "TIMED_S", 0)
    monkeypatch.setattr(rates, "MOVED_BYTES", MIB)
    doctor._plain_run.cache_clear()


@pytest.mark.slow
@ON_BOTH
def test_every_check_passes(device):
    report = nbmem.doctor()
    assert report.ok and len(report.checks) >= 15, report


@ON_BOTH
def test_the_report_has_it_all_and_nothing_personal_and_later_forecasts_use_it(quick_doctor, tmp_path, capsys, device):
    file = tmp_path / "doctor.json"
    assert cli.main(["doctor", "--report", str(file)]) == 0
    report, text = json.loads(file.read_text()), file.read_text() + capsys.readouterr().out
    kernels = ["attention kernel", "fused layers"] if device == "gpu" else ["attention kernel"]
    assert [check["name"] for check in report["checks"]] == [*kernels, "plain fp32", "8-bit AdamW"]
    assert report["ok"] and report["machine"]["torch"] == importlib.metadata.version("torch") and "TFLOP/s" in text
    assert not [word for word in (platform.node(), getpass.getuser(), str(tmp_path)) if word in text.split('"')]
    assert str(Path.home()) not in text and str(tmp_path) not in text

    measured, here = report["measured"], hardware.find("here")
    assert len(measured) >= 7 and ("context_bytes" in measured) == (device == "gpu")
    assert all(getattr(here, name) == value > 0 for name, value in measured.items())
    assert hardware.find("t4") == hardware.PRESETS["t4"]
    if simulated_gpu.is_installed():
        assert measured["context_bytes"] == simulated_gpu.CONTEXT_BYTES


def test_a_forecast_follows_the_rates_and_sizes_that_were_measured(tiny, tmp_path, monkeypatch):
    from nbmem.worker import jobs

    def estimate(**measured):
        hardware.remember(gpu, measured)
        jobs._tracers.clear()
        return jobs.forecast(tiny("whisper"), hardware.find("here")).estimate

    gpu = dataclasses.replace(hardware.find("t4"), title="a GPU that was measured")
    monkeypatch.setattr(hardware, "_this_gpu", lambda _: gpu)
    assumed = estimate()
    measured = estimate(flops_16_per_s=1e9, context_bytes=650 * MIB, runtime_bytes=4 * GIB)
    assert measured.seconds_per_step > 10 * assumed.seconds_per_step
    assert measured.overhead_bytes == pytest.approx(assumed.overhead_bytes + 500 * MIB, rel=0.01)
    assert measured.host_bytes > assumed.host_bytes + 2 * GIB
    monkeypatch.setattr(platform, "node", lambda: "another machine with the same home folder")
    assert hardware.find("here") == gpu


def test_measurements_of_other_releases_open_and_attention_follows_their_matrix_rate(monkeypatch):
    gpu = dataclasses.replace(hardware.find("t4"), title="a GPU that was measured")
    monkeypatch.setattr(hardware, "_this_gpu", lambda _: gpu)
    as_first_released = {"flops_16_per_s": 20e12, "flops_32_per_s": 4e12, "memory_bytes_per_s": 2.4e11}
    as_first_released |= {"link_bytes_per_s": 9e9, "disk_bytes_per_s": 1e8, "context_bytes": 130 * MIB}
    for stored in (as_first_released, as_first_released | {"from_a_later_release": 1}):
        hardware.remember(gpu, stored)
        here = hardware.find("here")
        assert here == dataclasses.replace(gpu, **as_first_released)
        assert (here.attention_rate(backward=False), here.attention_rate(backward=True)) == (10e12, 7e12)


@pytest.mark.parametrize(
    ("version", "is_named"), [("5.27.9", False), ("5.3.0", False), ("5.28.0.dev0", True), ("6.0", True), (None, False)]
)
def test_a_library_newer_than_those_tested_is_named(monkeypatch, version, is_named):
    monkeypatch.setattr(libraries, "NEWEST_TESTED", {"transformers": (5, 27)})
    monkeypatch.setattr(libraries, "installed_version", {"transformers": version}.get)
    monkeypatch.setattr(client.Worker, "ask", lambda *_, **__: {})
    report = repr(nbmem.doctor())
    assert (f"tested with: transformers {version}" in report) == is_named
    assert ("pip install 'transformers<5.28'" in report) == is_named


@ON_BOTH
@pytest.mark.parametrize(("factor", "note"), [(0.96, "the forecast is too low"), (1.05, "the forecast is too high")])
def test_a_wrong_forecast_fails(examine, monkeypatch, factor, note, device):
    def wrong(tracer, plan, step=Tracer.step):
        trace = step(tracer, plan)
        return dataclasses.replace(trace, peaks={"training": {"weights": factor * sum(trace.peak.values())}})

    monkeypatch.setattr(Tracer, "step", wrong)
    result = examine("plain fp32")
    assert (result["ok"], result["note"]) == (False, note)


@ON_BOTH
def test_a_wrong_gradient_fails_though_adamw_hides_it_from_the_losses(examine, monkeypatch, device):
    def too_large(updater, loss, backward=Updater.backward, **options):
        backward(updater, 1.05 * loss, **options)

    monkeypatch.setattr(Updater, "backward", too_large)
    assert examine("plain fp32")["note"] == "a gradient is off by more than 0.01"


@ON_BOTH
def test_a_missing_attention_kernel_fails(examine, device):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "no fused kernel" in examine("attention kernel")["note"]
    if simulated_gpu.is_installed():
        assert simulated_gpu.faults()


def test_a_kernel_that_cannot_load_fails_its_check_and_names_no_folder(quick_doctor, monkeypatch, capsys):
    def missing():
        raise OSError(f"{Path.home()}/env/libbitsandbytes.so: no kernel image is available\nMore advice.")

    monkeypatch.setattr("nbmem.memory.patches.bitsandbytes", missing)
    assert cli.main(["doctor", "--json"]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["ok"] for check in checks] == [True, True, False]
    assert checks[2]["note"] == "OSError: .../libbitsandbytes.so: no kernel image is available"


def test_a_report_replaces_only_a_report_and_a_bad_place_is_refused_at_once(tmp_path, monkeypatch):
    def ask(*_, **__):
        asked.append(True)
        raise RunError("No module named torch")

    asked = []
    monkeypatch.setattr(client.Worker, "ask", ask)
    (tmp_path / "mine.json").write_text("{}")
    for place, message in (("mine.json", "no earlier report"), (".", "no earlier report"), ("no/file", "Nothing can")):
        with pytest.raises(InputError, match=message):
            nbmem.doctor(report=tmp_path / place)
    assert not asked and (tmp_path / "mine.json").read_text() == "{}"
    for _ in range(2):
        assert not nbmem.doctor(report=tmp_path / "doctor.json").ok
    assert json.loads((tmp_path / "doctor.json").read_text())["checks"][0]["note"] == "No module named torch"
