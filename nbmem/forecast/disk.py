"""The forecast of disk space, for each of a run's disks and for its backup, and the `StoragePlan` that follows from it.

A run writes to three places: its own folder, the Hub's cache and nbmem's cache. Places on one file system share its
room. The run's folder holds two checkpoints, because the old one stays until the new one is complete, and at the end
the export.

If all that does not fit, the older checkpoint is deleted just before the export, and the plan may give up more:

- The download, where the checkpoint holds every weight of the network. It is deleted after the first checkpoint.
- Or else the merged model, if it still does not fit. The result is then an adapter or a delta, and `nbmem merge` or
  `nbmem export` makes the model on a machine with more room.

The backup needs room for two checkpoints. If two full ones do not fit and two deltas do, it gets deltas.
"""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from nbmem import places
from nbmem.errors import InputError
from nbmem.forecast.cost_model import MARGIN, CostModel
from nbmem.forecast.trace import Trace
from nbmem.models.downloads import WEIGHT_SUFFIXES, repository_cache
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan, StoragePlan
from nbmem.units import format_bytes

# What takes room, in the words of the verdict.
DOWNLOAD = "the download"
CHECKPOINTS = "two checkpoints"
DELTAS = "two deltas"
EXPORT = "the export"

UPLOAD_BYTES_PER_S = 2e7  # To Drive or the Hub. An assumption.
DELTA_PARAMETERS_PER_S = 5e7  # How fast the host quantizes a delta.
CLOSING_S = 3  # For the plots, and for the backup to notice that the run has ended.
FULLEST_WITH_BEST = 0.8  # The best checkpoint is optional, so it is kept only if the disk stays below this share.


class Need(NamedTuple):
    """How much room a run needs in one place, and how much there is."""

    description: str  # Follows an amount, as in "3 GiB of disk".
    needed_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Disk:
    """One file system."""

    title: str  # Follows an amount.
    free_bytes: int


Usage = dict[Disk, dict[str, int]]  # For each disk, the bytes of each thing that is written to it.


class DiskModel:
    """Answers the planner's and the forecast's questions about disk space, for one model on one machine."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._family = costs.family
        self._hardware = costs.budget.hardware

        # The base model's weights, at the size that they have in its files.
        itemsize = self._family.source.itemsize()
        weights = list(costs.model.parameters())
        self._trained_count = sum(weight.numel() for weight in weights if weight.requires_grad)
        self._base_bytes = itemsize * sum(weight.numel() for weight in weights)
        self._trained_base_bytes = itemsize * self._trained_count
        self._frozen_base_bytes = self._base_bytes - self._trained_base_bytes

        self._run_disk = Disk("of disk", self._hardware.disk_bytes)
        self._disks_by_id = {self._hardware.disk_id: self._run_disk}
        self._hub_disk = self._disk_of(Path(constants.HF_HUB_CACHE))
        self.cache_disk = self._disk_of(places.cache_home())

    def _disk_of(self, cache: Path) -> Disk:
        """Return the disk that holds one of the two caches. A preset has no real folders, but may have scratch."""
        if self._hardware.disk_id is not None:
            disk = Disk(f"on the disk of {cache}", places.free_bytes(cache))
            return self._disks_by_id.setdefault(places.disk_id(cache), disk)
        if self._hardware.scratch_disk_bytes:
            return Disk("of scratch disk", self._hardware.scratch_disk_bytes)
        return self._run_disk

    # The storage plan.

    def storage_plan(self, plan: Plan, trace: Trace) -> StoragePlan:
        """Decide what the run keeps. It ignores any storage plan that `plan` has already."""
        storage = self._fit_on_run_disk(plan, trace)
        used_bytes = sum(self._peak_usage(plan, trace)[self._run_disk].values())
        best_bytes = 2 * self._costs.footprint(plan.recipe).result_bytes  # There are two while one is replaced.
        return replace(storage, keeps_best=used_bytes + best_bytes < FULLEST_WITH_BEST * self._run_disk.free_bytes)

    def _fit_on_run_disk(self, plan: Plan, trace: Trace) -> StoragePlan:
        """Return the storage plan that gives up the least, in the order that this module's docstring describes."""
        recipe = plan.recipe
        roomy = StoragePlan(backs_up_deltas=self.backs_up_deltas(recipe))
        written = self._written_bytes(plan, trace)[self._run_disk]
        written_bytes = sum(written.values())
        if written_bytes <= (1 - MARGIN) * self._run_disk.free_bytes:
            return roomy

        pruned = replace(roomy, prunes_before_export=True)
        needs_base_to_the_end = recipe.lora or roomy.backs_up_deltas or self._exported_network_bytes(recipe)
        if not needs_base_to_the_end and self._can_delete_download(written.get(DOWNLOAD, 0)):
            return replace(pruned, deletes_download=True)
        if not written[EXPORT] and not roomy.backs_up_deltas:
            return roomy  # Nothing can be given up.
        freed_bytes = min(written[EXPORT], self._costs.footprint(recipe).save_bytes)
        if written_bytes - freed_bytes <= self._run_disk.free_bytes or recipe.random_weights:
            return pruned
        return replace(pruned, exports_model=False)

    def _can_delete_download(self, coming_bytes: int) -> bool:
        """Return whether all of the trained weights are still to be downloaded. A run deletes only its own download."""
        if not coming_bytes or self._family.source.file:
            return False
        # Configs and tokenizers arrive before the plan is made, and must not count as weights that are here already.
        small_files = {file.resolve() for file in self._downloaded_files() if file.suffix not in WEIGHT_SUFFIXES}
        return self._trained_base_bytes <= coming_bytes + sum(file.stat().st_size for file in small_files)

    # Room on the disks.

    def needs(self, plan: Plan, trace: Trace) -> list[Need]:
        """Return what the run needs of each disk and of its backup. The first is the disk with the run's folder."""
        needs = []
        for disk, usage in self._peak_usage(plan, trace).items():
            listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in usage.items() if size)
            needs.append(Need(f"{disk.title} ({listed})", sum(usage.values()), disk.free_bytes))
        recipe = plan.recipe
        if recipe.backup_place:
            description = f"in {recipe.backup_place}, for two checkpoints"
            needs.append(Need(description, 2 * self._backed_up_bytes(recipe), self._backup_room_bytes(recipe)))
        return needs

    def has_room_for_saves(self, recipe: Recipe) -> bool:
        """Return whether two full checkpoints fit here, and in the backup that the run has or is likely to get."""
        checkpoints_bytes = 2 * self._costs.footprint(recipe).save_bytes
        backup_room_bytes = self._backup_room_bytes(recipe)
        if backup_room_bytes and checkpoints_bytes > backup_room_bytes:
            return False
        download_bytes = self.download_bytes if self._hub_disk == self._run_disk else 0
        return checkpoints_bytes + download_bytes <= self._run_disk.free_bytes

    def has_room_for_copies(self, recipe: Recipe) -> bool:
        """Return whether two deltas fit a backup that is too small for full checkpoints, or two full ones fit."""
        return self._only_deltas_fit_backup(recipe) or self.has_room_for_saves(recipe)

    def _peak_usage(self, plan: Plan, trace: Trace) -> Usage:
        """Return what the disks hold when they are fullest: all that is written, less what the run gives up."""
        usage = self._written_bytes(plan, trace)
        storage = self._fit_on_run_disk(plan, trace)
        checkpoint_bytes = self._costs.footprint(plan.recipe).save_bytes
        beside_run = usage[self._run_disk]
        if storage.deletes_download:  # The second checkpoint takes the download's room.
            freed_bytes = min(self._trained_base_bytes, checkpoint_bytes)
            beside_run["what stays of the download"] = beside_run.pop(DOWNLOAD) - freed_bytes
        if not storage.exports_model:
            beside_run[EXPORT] = 0
        elif storage.prunes_before_export:  # The export takes the older checkpoint's room.
            beside_run[EXPORT] -= min(beside_run[EXPORT], checkpoint_bytes)
        if storage.keeps_only_deltas:
            beside_run[CHECKPOINTS] = 0
        return usage

    def _written_bytes(self, plan: Plan, trace: Trace) -> Usage:
        """Return what a run would write to each disk if it gave up nothing."""
        recipe = plan.recipe
        usage: Usage = {disk: {} for disk in (self._run_disk, self._hub_disk, self.cache_disk)}
        usage[self._hub_disk][DOWNLOAD] = self.download_bytes

        beside_run = usage[self._run_disk]
        beside_run[CHECKPOINTS] = 2 * self._costs.footprint(recipe).save_bytes
        if self.backs_up_deltas(recipe):
            beside_run[DELTAS] = 2 * self._backed_up_bytes(recipe)
        beside_run[EXPORT] = self._export_bytes(recipe)

        encoded_bytes, _ = self._costs.cache_size(recipe, plan.most_steps)
        _, offloaded_to_disk_bytes = self._costs.offloaded_bytes(plan, trace)
        in_cache = usage[self.cache_disk]
        in_cache["the encoders' cache"] = encoded_bytes
        in_cache["offloaded tensors"] = offloaded_to_disk_bytes * self._hardware.ranks_here(recipe.gpus)
        in_cache["the data from Drive"] = self._drive_data_bytes
        if places.is_on_drive(recipe.backup_place):  # What is written to Drive waits on the local disk for its upload.
            in_cache["Drive's cache"] = self._backed_up_bytes(recipe)
        return usage

    @functools.cached_property
    def _drive_data_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._costs.data.files_on_drive())

    # The download.

    @functools.cached_property
    def download_bytes(self) -> int:
        """What is still to be downloaded. A killed download starts again from zero, so it counts for nothing."""
        arrived = {file.resolve() for file in self._downloaded_files()}  # Two names may share one file.
        return max(0, self._total_download_bytes - sum(file.stat().st_size for file in arrived))

    def _downloaded_files(self) -> list[Path]:
        """Return the files of the run's commit that the Hub's cache has. Those of other commits are of no use."""
        commit = self._family.source.commit
        return self._in_hub_cache(f"snapshots/{commit}/**/*") if commit else []

    @property
    def _total_download_bytes(self) -> int:
        source = self._family.source
        if source.random_weights or not source.hub_id:
            return 0
        if not source.entry:
            return self._base_bytes
        return source.entry.download_bytes - self._family.spec.spared_download_bytes(self._family.options)

    def _in_hub_cache(self, pattern: str) -> list[Path]:
        """Return the model's files in the Hub's cache that match `pattern`. A forecast for a preset finds none."""
        hub_id = self._family.source.hub_id
        if not hub_id or self._hardware.name != "here":
            return []
        return [file for file in repository_cache(hub_id).glob(pattern) if file.is_file()]

    # The export.

    def model_bytes(self, recipe: Recipe) -> int:
        """Return the size of the exported network, without a pipeline's frozen encoders."""
        if recipe.lora:  # The adapter is merged into the frozen weights, and adds nothing to their size.
            return self._frozen_base_bytes
        return self._frozen_base_bytes + self._costs.footprint(recipe).result_bytes

    def _export_bytes(self, recipe: Recipe) -> int:
        """Return the room that the export adds."""
        return self._exported_network_bytes(recipe) + self._encoder_bytes

    def _exported_network_bytes(self, recipe: Recipe) -> int:
        """Return the room that the trained network's file adds. It is 0 where that is the checkpoint's own file."""
        equals_checkpoint = not self._frozen_base_bytes and not recipe.ema
        if equals_checkpoint and self._family.exporter.links_checkpoint:
            return 0
        return self._costs.footprint(recipe).result_bytes + self._frozen_base_bytes

    @functools.cached_property
    def _encoder_bytes(self) -> int:
        """The size of a pipeline's frozen encoders, of which its export holds copies."""
        source = self._family.source
        # An encoder that is named by a string is a part of the trained network, and has no files of its own.
        networks = [encoder.part for encoder in self._family.task.encoders() if not isinstance(encoder.part, str)]
        if not networks or source.random_weights:
            return 0
        if source.folder:
            files: set[Path] = set()
            for network in networks:
                with contextlib.suppress(InputError):  # A forecast needs no weights, so the folder may lack them.
                    files.update(network.weight_files())
            return sum(file.stat().st_size for file in files)
        if source.file:  # The network is a local file, so all of the download is encoders.
            return self._total_download_bytes
        return max(0, self._total_download_bytes - self._base_bytes)

    # The backup.

    def backs_up_deltas(self, recipe: Recipe) -> bool:
        """Return whether the run has a backup, and that gets deltas in place of full checkpoints."""
        return bool(recipe.backup_place) and self._only_deltas_fit_backup(recipe)

    def _only_deltas_fit_backup(self, recipe: Recipe) -> bool:
        if recipe.lora or recipe.random_weights:  # An adapter is small already, and random weights have no base.
            return False
        footprint = self._costs.footprint(recipe)
        return 2 * footprint.delta_save_bytes <= self._backup_room_bytes(recipe) < 2 * footprint.save_bytes

    def _backed_up_bytes(self, recipe: Recipe) -> int:
        """Return the size of one checkpoint in the backup."""
        footprint = self._costs.footprint(recipe)
        return footprint.delta_save_bytes if self.backs_up_deltas(recipe) else footprint.save_bytes

    def _backup_room_bytes(self, recipe: Recipe) -> int:
        """Return the room in the backup, or 0 if there is no backup to plan for.

        A run on a free Colab that leaves `backup` unset is planned for a free Drive, so that it can get one later.
        """
        place = recipe.backup_place
        if not place:
            is_free_colab = places.on_colab() if self._hardware.name == "here" else self._hardware.name == "t4"
            return places.FREE_DRIVE_BYTES if is_free_colab and recipe.backup != "off" else 0
        if places.is_on_hub(place):
            return places.FREE_HUB_BYTES
        folder = Path(place).expanduser()
        replaceable_bytes = places.held_bytes(folder / "saves") + places.held_bytes(folder / "model")
        return max(1, places.free_bytes(folder) + replaceable_bytes)  # At least 1, because 0 means no backup.

    # Time.

    def seconds(self, plan: Plan) -> tuple[float, float]:
        """Return the time for one checkpoint, and for what follows the last. `plan.storage` must be decided."""
        return self._checkpoint_s(plan.recipe, plan.storage), self._closing_s(plan.recipe, plan.storage)

    def _checkpoint_s(self, recipe: Recipe, storage: StoragePlan) -> float:
        bytes_per_s = self._hardware.disk_bytes_per_s
        seconds = 0.0
        if not storage.keeps_only_deltas:
            seconds += self._costs.footprint(recipe).save_bytes / bytes_per_s
        if storage.backs_up_deltas:
            # A delta reads the base and quantizes the change: once for the weights, and once for their average.
            delta_s = self._trained_base_bytes / bytes_per_s + self._trained_count / DELTA_PARAMETERS_PER_S
            delta_count = 2 if recipe.ema else 1
            seconds += delta_count * delta_s + self._backed_up_bytes(recipe) / bytes_per_s
        return seconds

    def _closing_s(self, recipe: Recipe, storage: StoragePlan) -> float:
        """Return the time for the export, and for copying it and the last checkpoint to the backup."""
        bytes_per_s = self._hardware.disk_bytes_per_s
        seconds: float = CLOSING_S
        if storage.exports_model:
            # Each byte is read and written. An export shares the checkpoint's file only where the disk is short.
            exported_bytes = self.model_bytes(recipe) + self._encoder_bytes
            if storage.prunes_before_export:
                exported_bytes = self._export_bytes(recipe)
            seconds += 2 * exported_bytes / bytes_per_s
        place = recipe.backup_place
        if not place:
            return seconds
        copied_bytes = self._backed_up_bytes(recipe)
        model_fits = copied_bytes + self.model_bytes(recipe) < self._backup_room_bytes(recipe)
        if storage.exports_model and model_fits and not recipe.lora:
            copied_bytes += self.model_bytes(recipe)
        if places.is_on_hub(place) or places.is_on_drive(place):
            return seconds + copied_bytes / UPLOAD_BYTES_PER_S
        return seconds + 2 * copied_bytes / bytes_per_s  # A copy in a plain folder is also read back.

    # What the user is told.

    def notices(self, plan: Plan) -> list[str]:
        """Return what the user may want to see to before the run, though none of it stops the run."""
        notices = []
        leftovers = self._in_hub_cache("blobs/*.incomplete")
        if leftovers:
            notices.append(
                f"Unfinished downloads take {format_bytes(sum(blob.stat().st_size for blob in leftovers))}, and are "
                f"never resumed. Unless one is under way, delete {leftovers[0].parent}/*.incomplete."
            )
        return notices + self.on_keeping(plan)

    def on_keeping(self, plan: Plan) -> list[str]:
        """Return a notice for the checkpoints and one for the result, if the backup or the disk is too small for it."""
        recipe = plan.recipe
        footprint = self._costs.footprint(recipe)
        place = recipe.backup_place or "A free Google Drive (15 GB)"
        notices = []
        if self._only_deltas_fit_backup(recipe):
            notices.append(
                f"{place} has no room for two checkpoints of {format_bytes(footprint.save_bytes)}. A backup there "
                f"keeps them as deltas of {format_bytes(footprint.delta_save_bytes)}, and a resume from one is close, "
                "not exact."
            )
        about_result = self._notice_about_result(plan, place)
        if about_result:
            notices.append(about_result)
        return notices

    def _notice_about_result(self, plan: Plan, place: str) -> str | None:
        recipe = plan.recipe
        model_bytes = self.model_bytes(recipe)
        model_size = format_bytes(model_bytes)
        if not plan.storage.exports_model:
            result = "the adapter" if recipe.lora else "a delta"
            if plan.storage.keeps_only_deltas:
                result += ", as are this machine's own checkpoints"
            return (
                f"The disk has no room for the model ({model_size}), so the result is {result}. "
                "`nbmem merge` makes the model."
            )
        room_bytes = self._backup_room_bytes(recipe)
        if recipe.lora or not room_bytes:
            return None
        if recipe.backup_place and room_bytes < self._backed_up_bytes(recipe) + model_bytes:
            return (
                f"{place} has room for the checkpoints, but not for the export ({model_size}). "
                "`nbmem export` makes that from the last checkpoint, on any machine."
            )
        if room_bytes < model_bytes:
            delta_size = format_bytes(self._costs.footprint(recipe).delta_bytes)
            return (
                f"{place} cannot hold the model ({model_size}). `nbmem export --format delta` makes {delta_size} of it."
            )
        return None
