"""What a plan would take of each disk and of the backup, and what gives way where the room is short."""

import functools
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from nbmem import places
from nbmem.forecast.cost_model import MARGIN, CostModel
from nbmem.forecast.trace import Trace
from nbmem.models.source import WEIGHT_SUFFIXES
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan
from nbmem.units import format_bytes

Need = tuple[str, int, int]  # What is needed, in words that follow an amount; its bytes; and the bytes at hand.
DOWNLOAD, CHECKPOINTS, DELTAS, EXPORT = "the download", "two checkpoints", "two deltas", "the export"
UPLOAD_BYTES_PER_S = 2e7  # To Drive or the Hub. An assumption.
DELTA_PARAMETERS_PER_S = 5e7  # Quantized on the host.
CLOSING_S = 3  # The plots, and the backup's last look.


@dataclass(frozen=True)
class Disk:
    title: str  # Follows an amount.
    free_bytes: int


Use = dict[Disk, dict[str, int]]  # The bytes of each thing that is written to each disk.


class DiskModel:
    """A run writes to its folder, the Hub's cache and nbmem's cache. Those on one filesystem share its room."""

    def __init__(self, costs: CostModel) -> None:
        self._costs, self._family, self._hardware = costs, costs.family, costs.budget.hardware
        self._weights, self._released_itemsize = list(costs.model.parameters()), self._family.source.itemsize()
        self._trained_count = sum(weight.numel() for weight in self._weights if weight.requires_grad)
        self._run_disk = Disk("of disk", self._hardware.disk_bytes)
        self._found_disks = {self._hardware.disk_id: self._run_disk}
        self._hub_disk, self.cache_disk = map(self._find_disk, (Path(constants.HF_HUB_CACHE), places.cache_home()))

    def _find_disk(self, folder: Path) -> Disk:
        if self._hardware.disk_id is not None:
            found = Disk(f"on the disk of {folder}", places.free_bytes(folder))
            return self._found_disks.setdefault(places.disk_id(folder), found)
        scratch_bytes = self._hardware.scratch_disk_bytes
        return Disk("of scratch disk", scratch_bytes) if scratch_bytes else self._run_disk

    def needs(self, plan: Plan, trace: Trace) -> list[Need]:
        """The first is of the disk that holds the run."""
        needs = []
        for disk, use in self.use(plan, trace).items():
            listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in use.items() if size)
            needs.append((f"{disk.title} ({listed})", sum(use.values()), disk.free_bytes))
        if (recipe := plan.recipe).backup:
            needs.append(
                (f"in {recipe.backup}, for two checkpoints", 2 * self._copy_bytes(recipe), self._room_bytes(recipe))
            )
        return needs

    def notices(self, plan: Plan) -> list[str]:
        """What does not stop the run, but the user may want to see to first."""
        notices = []
        if leftovers := [blob for blob in self._cached("blobs/*") if blob.suffix == ".incomplete"]:
            notices.append(
                f"Unfinished downloads take {format_bytes(sum(blob.stat().st_size for blob in leftovers))}, and are "
                f"never resumed. Unless one is under way, delete {leftovers[0].parent}/*.incomplete."
            )
        return notices + self.on_keeping(plan)

    def on_keeping(self, plan: Plan) -> list[str]:
        """In which format the result gets off the machine, where that is not simply the model."""
        recipe, notices = plan.recipe, []
        footprint, room_bytes = self._costs.footprint(recipe), self._room_bytes(recipe)
        model, delta = format_bytes(self.model_bytes(recipe)), format_bytes(footprint.delta_bytes)
        place = recipe.backup or "A free Google Drive (15 GB)"
        if self._needs_deltas(recipe):
            notices.append(
                f"{place} has no room for two checkpoints of {format_bytes(footprint.save_bytes)}. A backup there "
                f"keeps them as deltas of {delta}, and a resume from one is close, not exact."
            )
        if plan.gives_way == "model":
            kept = "the adapter" if recipe.lora else "a delta, as are this machine's own checkpoints"
            notices.append(
                f"The disk has no room for the model ({model}), so the result is {kept}. `nbmem merge` makes the model."
            )
        elif recipe.lora or not room_bytes:
            pass
        elif recipe.backup and room_bytes < self._copy_bytes(recipe) + self.model_bytes(recipe):
            notices.append(
                f"{place} has room for the checkpoints, but not for the export ({model}). "
                "`nbmem export` makes that from the last checkpoint, on any machine."
            )
        elif room_bytes < self.model_bytes(recipe):
            notices.append(
                f"{place} cannot hold the model ({model}). `nbmem export --format delta` makes {delta} of it."
            )
        return notices

    def backs_up_deltas(self, recipe: Recipe) -> bool:
        return bool(recipe.backup) and self._needs_deltas(recipe)

    def model_bytes(self, recipe: Recipe) -> int:
        """Of the exported network, without a pipeline's frozen encoders."""
        return self._frozen_bytes + (0 if recipe.lora else self._costs.footprint(recipe).result_bytes)

    def seconds(self, plan: Plan) -> tuple[float, float]:
        """Of writing a checkpoint; and of what follows the last one, which is the export and the end of the backup."""
        recipe, rate = plan.recipe, self._hardware.disk_bytes_per_s
        has_model = plan.gives_way != "model"
        save_s = self._costs.footprint(recipe).save_bytes / rate * (has_model or not plan.backs_up_deltas)
        if plan.backs_up_deltas:
            base_s = self._trained_count * (self._released_itemsize / rate + 1 / DELTA_PARAMETERS_PER_S)
            save_s += self._copy_bytes(recipe) / rate + base_s * (1 + recipe.ema)
        closing_s = CLOSING_S + has_model * 2 * self._export_bytes(recipe) / rate  # Read, and written.
        if recipe.backup:
            copied_bytes = self._copy_bytes(recipe) + self.model_bytes(recipe) * (has_model and not recipe.lora)
            copied_bytes = copied_bytes if copied_bytes < self._room_bytes(recipe) else self._copy_bytes(recipe)
            is_far = places.is_on_hub(recipe.backup) or places.is_on_drive(recipe.backup)
            closing_s += copied_bytes / (UPLOAD_BYTES_PER_S if is_far else rate / 2)  # A copy is also read back.
        return save_s, closing_s

    def keeps_best(self, plan: Plan, trace: Trace) -> bool:
        """The best checkpoint is a luxury, and there are two of it while one is replaced."""
        best_bytes = 2 * self._costs.footprint(plan.recipe).result_bytes
        return sum(self.use(plan, trace)[self._run_disk].values()) + best_bytes < 0.8 * self._run_disk.free_bytes

    def has_room_for_saves(self, recipe: Recipe) -> bool:
        """For two whole ones, here and in the backup that the run has or is likely to get."""
        on_disk_bytes = needed_bytes = 2 * self._costs.footprint(recipe).save_bytes
        on_disk_bytes += self.download_bytes * (self._hub_disk == self._run_disk)
        return needed_bytes <= (self._room_bytes(recipe) or needed_bytes) and on_disk_bytes <= self._run_disk.free_bytes

    def has_room_for_copies(self, recipe: Recipe) -> bool:
        """For two in the backup, be they deltas."""
        return self._needs_deltas(recipe) or self.has_room_for_saves(recipe)

    def gives_way(self, plan: Plan, trace: Trace) -> str | None:
        """What a short disk loses: the older checkpoint, the download, or a model that can be merged later."""
        written = self._written_bytes(plan, trace)[self._run_disk]
        if sum(written.values()) <= (1 - MARGIN) * self._run_disk.free_bytes:
            return None
        save_bytes = self._costs.footprint(plan.recipe).save_bytes
        is_enough = sum(written.values()) - min(written[EXPORT], save_bytes) <= self._run_disk.free_bytes
        if plan.recipe.lora or written[DELTAS]:  # Both need the download.
            return "older save" if is_enough else "model"
        if written[EXPORT]:
            return "older save"
        # Configs and tokenizers arrive before the plan is made, and must not count as weights that are here already.
        small = {file.resolve() for file in self._cached("snapshots/**/*") if file.suffix not in WEIGHT_SUFFIXES}
        coming_bytes = written.get(DOWNLOAD, 0) + sum(file.stat().st_size for file in small)
        is_replaceable = written.get(DOWNLOAD) and self._released_itemsize * self._trained_count <= coming_bytes
        return "download" if is_replaceable and not self._family.source.file else None

    def use(self, plan: Plan, trace: Trace) -> Use:
        use, save_bytes = self._written_bytes(plan, trace), self._costs.footprint(plan.recipe).save_bytes
        beside_run = use[self._run_disk]
        if (gives_way := self.gives_way(plan, trace)) == "download":
            beside_run[DOWNLOAD] -= min(self._released_itemsize * self._trained_count, save_bytes)
        elif gives_way == "model":
            beside_run |= {EXPORT: 0} | ({CHECKPOINTS: 0} if beside_run[DELTAS] else {})
        elif gives_way:
            beside_run[EXPORT] -= min(beside_run[EXPORT], save_bytes)
        return use

    def _written_bytes(self, plan: Plan, trace: Trace) -> Use:
        costs, recipe = self._costs, plan.recipe
        save_bytes = costs.footprint(recipe).save_bytes
        use: Use = {disk: {} for disk in (self._run_disk, self._hub_disk, self.cache_disk)}
        use[self._hub_disk][DOWNLOAD] = self.download_bytes
        use[self._run_disk] |= {
            CHECKPOINTS: 2 * save_bytes,  # The old one stays until the new one is whole.
            DELTAS: 2 * self._copy_bytes(recipe) * self.backs_up_deltas(recipe),
            EXPORT: self._export_bytes(recipe),
        }
        use[self.cache_disk] |= {
            "the encoders' cache": costs.cache_size(recipe, plan.most_steps)[0],
            "offloaded tensors": costs.offloaded_bytes(plan, trace)[1] * self._hardware.ranks_here(recipe.gpus),
            "the data from Drive": self._drive_data_bytes,
            "Drive's cache": self._copy_bytes(recipe) * places.is_on_drive(recipe.backup),  # Writes wait there.
        }
        return use

    @functools.cached_property
    def download_bytes(self) -> int:
        """What is still to come. Each try at a file starts anew, so what a killed one left counts for nothing."""
        arrived_bytes = sum(blob.stat().st_size for blob in self._cached("blobs/*") if blob.suffix != ".incomplete")
        return max(0, self._whole_download_bytes - arrived_bytes)

    def _cached(self, pattern: str) -> list[Path]:
        """The model's files in the Hub's cache, if the forecast is for this machine."""
        if not (hub_id := self._family.source.hub_id) or self._hardware.name != "here":
            return []
        files = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}").glob(pattern)
        return [file for file in files if file.is_file()]

    @property
    def _whole_download_bytes(self) -> int:
        source = self._family.source
        if source.random_weights or not source.hub_id:
            return 0
        if not source.entry:
            return self._released_itemsize * sum(weight.numel() for weight in self._weights)
        return source.entry.download_bytes - self._family.spec.spared_download_bytes(self._family.options)

    @property
    def _frozen_bytes(self) -> int:
        return self._released_itemsize * sum(one.numel() for one in self._weights if not one.requires_grad)

    def _export_bytes(self, recipe: Recipe) -> int:
        is_linked = self._family.exporter.links_checkpoint and not (self._frozen_bytes or recipe.ema)
        network_bytes = 0 if is_linked else self._costs.footprint(recipe).result_bytes + self._frozen_bytes
        return network_bytes + self._copied_encoder_bytes

    @property
    def _copied_encoder_bytes(self) -> int:
        """An export links to the frozen encoders' download, unless that is on Kaggle's scratch disk, which is lost."""
        is_kaggle = places.on_kaggle() if self._hardware.name == "here" else self._hardware.scratch_disk_bytes > 0
        has_encoders = any(not isinstance(encoder.part, str) for encoder in self._family.task.encoders())
        if not (is_kaggle and has_encoders) or self._hub_disk == self._run_disk:
            return 0
        network_bytes = self._released_itemsize * sum(weight.numel() for weight in self._weights)
        return max(0, self._whole_download_bytes - (0 if self._family.source.file else network_bytes))

    @functools.cached_property
    def _drive_data_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._costs.data.files_on_drive())

    def _room_bytes(self, recipe: Recipe) -> int:
        """Of the backup. A free Colab without one is taken to have a free Drive, and any other machine gets 0."""
        if not recipe.backup:
            is_free_colab = places.on_colab() if self._hardware.name == "here" else self._hardware.name == "t4"
            return places.FREE_DRIVE_BYTES * is_free_colab
        if places.is_on_hub(recipe.backup):
            return places.FREE_HUB_BYTES
        folder = Path(recipe.backup).expanduser()
        return max(1, places.free_bytes(folder) + sum(places.held_bytes(folder / name) for name in ("saves", "model")))

    def _needs_deltas(self, recipe: Recipe) -> bool:
        footprint, has_base = self._costs.footprint(recipe), not (recipe.lora or recipe.random_weights)
        return has_base and 2 * footprint.delta_save_bytes <= self._room_bytes(recipe) < 2 * footprint.save_bytes

    def _copy_bytes(self, recipe: Recipe) -> int:
        """Of one checkpoint in the backup."""
        footprint = self._costs.footprint(recipe)
        return footprint.delta_save_bytes if self.backs_up_deltas(recipe) else footprint.save_bytes
