import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from nbmem import Recipe, hardware, places
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.disk import DiskModel
from nbmem.forecast.trace import Tracer
from nbmem.memory.budget import Budget
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.run_plan import Plan, StoragePlan
from nbmem.units import GIB
from nbmem.worker.jobs import forecast

pytest_plugins = ["tests.services"]
VAE = "vae/diffusion_pytorch_model.safetensors"
LEAN = {"precision": "fp16-true", "optimizer": "adafactor", "encoders": "cache"}


@pytest.fixture
def on_the_hub(hub, tiny):
    hub.models["owner/tiny"] = Path(tiny("whisper").model)
    return tiny("whisper").replace(model="owner/tiny")


def disk_of(recipe, machine):
    """For a model at full size, with no step traced."""
    return DiskModel(CostModel(Tracer(load_family(recipe), Dataset(), machine), recipe, Budget.of(recipe, machine)))


def test_each_filesystem_is_budgeted_on_its_own(on_the_hub, hub, monkeypatch):
    together = forecast(on_the_hub, hardware.this_cpu(hub.cache)).estimate
    assert together.download_bytes > 0
    room_bytes = {hub.cache: together.download_bytes}
    monkeypatch.setattr(places, "disk_id", lambda path: int(path == hub.cache))
    monkeypatch.setattr(places, "free_bytes", lambda path: room_bytes.get(path, 2 * together.disk_bytes))
    apart = forecast(on_the_hub, hardware.this_cpu()).estimate
    assert apart.fits and apart.disk_bytes == together.disk_bytes - together.download_bytes
    room_bytes[hub.cache] //= 2
    assert f"on the disk of {hub.cache} (the download" in forecast(on_the_hub, hardware.this_cpu()).estimate.verdict


def test_kaggles_working_folder_is_not_charged_for_the_download(on_the_hub, forecast_here):
    colab, kaggle = (forecast_here(on_the_hub, name).estimate for name in ("t4", "kaggle"))
    assert kaggle.disk_bytes == colab.disk_bytes - colab.download_bytes < colab.disk_bytes
    small = dataclasses.replace(hardware.find("kaggle"), scratch_disk_bytes=1)
    assert "of scratch disk (the download" in forecast(on_the_hub, small).estimate.verdict


def test_an_export_needs_room_for_copies_of_the_frozen_encoders(tiny):
    recipe = Recipe("hunyuandit-v1.2", **LEAN)
    assert disk_of(recipe, hardware.find("t4"))._export_bytes(recipe) == pytest.approx(7.8 * GIB, rel=0.02)

    local = tiny("sd").replace(**LEAN)
    encoders = [Path(local.model, name) for name in ("text_encoder/model.safetensors", VAE)]
    assert disk_of(local, hardware.find("t4"))._export_bytes(local) == sum(file.stat().st_size for file in encoders)


def test_a_killed_download_is_not_counted_as_done_and_is_named(on_the_hub, hub):
    first = forecast(on_the_hub, hardware.this_cpu())
    assert first.disk.notices(first.plan) == []
    blobs = hub.cache / "models--owner--tiny/blobs"
    expected_bytes = first.disk.download_bytes
    leftover = shutil.copy(hub.models["owner/tiny"] / "model.safetensors", blobs / "ab12.0f3c.incomplete")
    disk = forecast(on_the_hub, hardware.this_cpu()).disk
    assert disk.download_bytes == expected_bytes > 0
    assert f"delete {blobs}/*.incomplete" in disk.notices(first.plan)[0]
    leftover.rename(blobs / "ab12")  # As a file of another commit would be.
    assert forecast(on_the_hub, hardware.this_cpu()).disk.download_bytes == expected_bytes
    (snapshot,) = blobs.parent.glob("snapshots/*")
    (snapshot / "model.safetensors").symlink_to(blobs / "ab12")
    assert forecast(on_the_hub, hardware.this_cpu()).disk.download_bytes == 0


def test_a_free_drive_takes_the_last_blocks_of_flux_though_not_their_export(colab):
    recipe = Recipe("flux.1-dev", train="last:4", frozen_precision="nf4", backup=places.DRIVE / "MyDrive/flux", **LEAN)
    disk = disk_of(recipe, hardware.find("t4"))
    assert disk.has_room_for_saves(recipe)
    assert "has room for the checkpoints, but not for the export (22." in disk.notices(Plan(recipe.decided()))[0]
    whole = recipe.replace(train="all", frozen_precision="auto")
    assert not disk_of(whole, hardware.find("t4")).has_room_for_saves(whole)


def test_a_run_whose_backup_is_off_is_not_planned_for_a_drive():
    recipe = Recipe("whisper-large-v3", precision="fp32", optimizer="adamw")
    disk = disk_of(recipe, hardware.find("t4"))
    assert not disk.has_room_for_saves(recipe)
    assert disk.has_room_for_saves(recipe.replace(backup="off"))


def test_a_short_disk_gives_up_the_older_checkpoint_and_then_the_merged_model(tiny):
    recipe = tiny("whisper").replace(train="last:1")
    roomy = forecast(recipe, hardware.this_cpu())
    assert roomy.plan.storage == StoragePlan(keeps_best=True)

    def storage_with(disk_bytes):
        machine = dataclasses.replace(roomy.hardware, disk_bytes=disk_bytes)
        short = dataclasses.replace(roomy, hardware=machine)
        assert short.estimate.fits
        return short.plan.storage

    needed_bytes = roomy.estimate.disk_bytes
    freed_bytes = min(roomy.estimate.save_bytes, roomy.estimate.result_bytes)
    assert storage_with(needed_bytes - 1) == StoragePlan(prunes_before_export=True)
    assert storage_with(needed_bytes - freed_bytes - 1).result_formats(is_lora=False) == ["delta"]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"keeps_best": True, "gives_way": None}, StoragePlan(keeps_best=True)),
        ({"gives_way": "older save"}, StoragePlan(prunes_before_export=True)),
        ({"gives_way": "download"}, StoragePlan(deletes_download=True, prunes_before_export=True)),
        (
            {"gives_way": "model", "backs_up_deltas": True},
            StoragePlan(backs_up_deltas=True, prunes_before_export=True, exports_model=False),
        ),
    ],
)
def test_a_plan_of_an_earlier_release_keeps_its_storage(stored, expected):
    plan = Plan.from_dict(stored | {"recipe": {"model": "whisper-tiny"}})
    assert plan.storage == expected
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))).storage == expected
