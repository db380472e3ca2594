"""What the forecast decides and the run obeys. A run stores it in plan.json."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nbmem import migrations
from nbmem.recipe import Decided, Recipe


@dataclass(frozen=True)
class StoragePlan:
    """Which files a run keeps on its disk and in its backup. `forecast/disk.py` decides it from the room on each."""

    # The weights with the lowest validation loss are kept, beside the last two checkpoints.
    keeps_best: bool = False
    # The backup has no room for two full checkpoints, so it gets deltas: the quantized change from the base model.
    backs_up_deltas: bool = False
    # The base weights are downloaded into the run's folder, and deleted once the first checkpoint has replaced them.
    deletes_download: bool = False
    # The older of the two checkpoints is deleted to make room for the export.
    prunes_before_export: bool = False
    # If this is False, the disk has no room for the merged model, and the result is the adapter or a delta.
    exports_model: bool = True

    @property
    def keeps_only_deltas(self) -> bool:
        """Whether the run's own checkpoints are deltas too, because its disk has no room for full ones."""
        return self.backs_up_deltas and not self.exports_model

    def result_formats(self, is_lora: bool) -> list[str]:
        """Return the formats that the run exports when it ends, the smallest first."""
        formats = []
        if is_lora:
            formats.append("lora")
        elif not self.exports_model:
            formats.append("delta")
        if self.exports_model:
            formats.append("model")
        return formats

    @classmethod
    def from_stored_plan(cls, stored: Mapping[str, Any]) -> Self:
        """Read the storage part of a plan.json of any release."""
        return cls(**_known_fields(cls, migrations.storage_plan_fields(stored)))


@dataclass(frozen=True)
class Plan:
    """Everything that the training loop needs to know. Each new field needs a default, so that stored plans open."""

    recipe: Decided
    # How much is offloaded from the GPU: first blocks with their optimizer state, and then activations.
    offload_bytes: int = 0
    # How many of the offloaded bytes may be in host RAM. The rest goes to disk.
    host_room_bytes: int = 0
    storage: StoragePlan = StoragePlan()

    # The forecast times of one step, one validation and one checkpoint, and of the export and the end of the backup.
    seconds_per_step: float = 0.0
    validation_s: float = 0.0
    save_s: float = 0.0
    closing_s: float = 0.0
    # The forecast times in which a language model writes the answers that are scored: the base, and the result.
    base_answering_s: float = 0.0
    answering_s: float = 0.0

    # With `max_hours`: the settings that were left at auto, and so follow the measured speed.
    timed: Sequence[str] = ()
    # With `max_hours`: the steps that were asked for or the default, unless there is no time to encode all their data.
    most_steps: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as values that JSON can hold."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read a plan.json of any release. Missing fields get their defaults, and other keys are left out."""
        fields = _known_fields(cls, stored)
        fields["recipe"] = Recipe.from_plan(stored["recipe"]).decided()
        fields["storage"] = StoragePlan.from_stored_plan(stored)
        return cls(**fields)


def _known_fields(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored}
