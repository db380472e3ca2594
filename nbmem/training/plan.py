"""What the loop is handed."""

from dataclasses import dataclass

from nbmem.recipe import Recipe


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # Nothing in it is left to decide.
    offload_bytes: int = 0  # How much leaves the device: blocks with their optimizer state, and then activations.
    host_room_bytes: int = 0  # How much of that host RAM may hold. The rest goes to disk.
