"""What the forecast decides, and the run obeys."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbmem.recipe import Decided


@dataclass(frozen=True)
class Plan:
    """What the training loop is handed."""

    recipe: Decided
    offload_bytes: int = 0  # How much leaves the device: blocks with their optimizer state, and then activations.
    host_room_bytes: int = 0  # How much of that host RAM may hold. The rest goes to disk.
    seconds_per_step: float = 0.0  # As forecast.
    keeps_best: bool = False  # Whether the disk has room for the weights with the best validation loss too.
    # What a short disk does without: the "download", the "older save", or the whole "model" beside a smaller result.
    gives_way: str | None = None
    backs_up_deltas: bool = False  # Because two whole checkpoints do not fit the backup.
    validation_s: float = 0.0  # This and the next two are as forecast.
    save_s: float = 0.0
    closing_s: float = 0.0  # The export, and the last of the backup.
    timed: Sequence[str] = ()  # With `max_hours`, the settings that were left at auto and follow the measured speed.
    most_steps: int | None = None  # With `max_hours`: as asked for, or as many as there is time to encode for.
