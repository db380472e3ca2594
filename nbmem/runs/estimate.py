"""`Estimate`: the forecast of a run as users get it, and as a run stores it. Nothing here imports torch."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from nbmem import migrations
from nbmem.recipe import Recipe
from nbmem.units import Breakdown, format_bytes, format_count, format_seconds


@dataclass(frozen=True, repr=False)
class Estimate:
    """A forecast for a whole run. Its times are rough."""

    recipe: Recipe  # With every `auto` decided.
    hardware: str
    parameters: int
    trainable_parameters: int
    parts: list[dict[str, Any]]  # Each with `name`, `parameters` and `trainable_parameters`.
    peak_bytes: int  # Live tensors on the GPU at the worst moment.
    breakdown: Breakdown  # At that moment.
    phases: dict[str, int]  # The peak of each phase, such as training or sampling.
    timeline: list[Breakdown]  # Through one step.
    overhead_bytes: int  # CUDA's context, the libraries' workspaces and fragmentation.
    limit_bytes: int  # For the peak and the overhead together.
    host_bytes: int  # The whole process. Without a GPU that includes the tensors.
    host_limit_bytes: int
    disk_bytes: int
    disk_limit_bytes: int
    download_bytes: int
    save_bytes: int  # One full checkpoint.
    result_bytes: int  # The exported network, or a LoRA run's adapter.
    moved_bytes_per_step: int  # What offload moves to and from the GPU.
    seconds_per_step: float
    total_seconds: float
    fits: bool
    verdict: str
    reasons: list[str]  # Why each `auto` became what it did.
    advice: list[str]  # What to change. If the run does not fit, the verdict comes first.
    sessions: int = 1  # How many starts the run takes, if `session_hours` pauses it.
    offloaded_bytes: int = 0  # What waits in host RAM or on the disk, and so is not in `peak_bytes`.

    def to_dict(self) -> dict[str, Any]:
        """Return the estimate as values that JSON can hold."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Read what `to_dict` gave, in this release or an earlier one."""
        return cls(**migrations.stored_fields(cls, values | {"recipe": Recipe.from_plan(values["recipe"])}))

    def table(self) -> list[tuple[str, str]]:
        """Return the main figures as rows of a label and a value. An indented label is a part of the one above."""

        def against(used_bytes: int, limit_bytes: int) -> str:
            return f"{format_bytes(used_bytes)} of {format_bytes(limit_bytes)}"

        time = f"{format_seconds(self.seconds_per_step)} a step, {format_seconds(self.total_seconds)} in all"
        if self.sessions > 1:
            time += f", over {self.sessions:,} sessions"
        offloaded = [("offloaded", format_bytes(self.offloaded_bytes))] if self.offloaded_bytes else []
        return [
            ("trained parameters", f"{format_count(self.trainable_parameters)} of {format_count(self.parameters)}"),
            ("GPU memory", against(self.peak_bytes + self.overhead_bytes, self.limit_bytes)),
            *((f"  {category}", format_bytes(size)) for category, size in self.breakdown.items()),
            ("  overhead", format_bytes(self.overhead_bytes)),
            *offloaded,
            ("host RAM", against(self.host_bytes, self.host_limit_bytes)),
            ("disk", against(self.disk_bytes, self.disk_limit_bytes)),
            ("  download", format_bytes(self.download_bytes)),
            ("  each checkpoint", format_bytes(self.save_bytes)),
            ("  result", format_bytes(self.result_bytes)),
            ("time, roughly", time),
        ]

    def __repr__(self) -> str:
        lines = [f"Forecast for {self.recipe.model} on {self.hardware}", ""]
        lines += [f"  {name:<20}{value}" for name, value in self.table()]
        advice = [line for line in self.advice if line != self.verdict]
        lines += ["", self.verdict, *advice, ""]
        lines += [f"- {reason}" for reason in self.reasons]
        return "\n".join(lines).rstrip()
