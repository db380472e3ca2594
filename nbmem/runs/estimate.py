"""The answer to "will it fit?"."""

import dataclasses
from dataclasses import dataclass
from types import GenericAlias
from typing import Any, Self

from nbmem.recipe import Recipe
from nbmem.units import Breakdown, format_bytes, format_count, format_seconds


def stored_fields(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a dataclass, from what an earlier release stored of it.

    A field that is newer gets its default or else its type's empty value, and one that is gone is left out.
    """
    found = {}
    for field in dataclasses.fields(kind):
        if field.name in values:
            found[field.name] = values[field.name]
        elif field.default is field.default_factory:  # It has neither.
            empty: Any = field.type if isinstance(field.type, type | GenericAlias) else lambda: None
            found[field.name] = empty()
    return found


@dataclass(frozen=True, repr=False)
class Estimate:
    """A forecast for a whole run. Its times are rough."""

    recipe: Recipe  # With every `auto` decided.
    hardware: str
    parameters: int
    trainable_parameters: int
    parts: list[dict[str, Any]]  # Each with `name`, `parameters` and `trainable_parameters`.
    peak_bytes: int  # Live tensors on the device at the worst moment.
    breakdown: Breakdown  # At that moment.
    phases: dict[str, int]  # The peak of each.
    timeline: list[Breakdown]  # Through one step.
    overhead_bytes: int  # The context, workspaces and fragmentation.
    limit_bytes: int  # For the peak and the overhead together.
    host_bytes: int  # The whole process. Without a GPU that includes the device's tensors.
    host_limit_bytes: int
    disk_bytes: int
    disk_limit_bytes: int
    download_bytes: int
    save_bytes: int
    result_bytes: int  # The exported network, or a LoRA run's adapter.
    moved_bytes_per_step: int  # To and from the tiers that are offloaded to.
    seconds_per_step: float
    total_seconds: float
    fits: bool
    verdict: str
    reasons: list[str]
    advice: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**stored_fields(cls, values | {"recipe": Recipe(**values["recipe"])}))

    def table(self) -> list[tuple[str, str]]:
        def against(used_bytes: int, limit_bytes: int) -> str:
            return f"{format_bytes(used_bytes)} of {format_bytes(limit_bytes)}"

        time = f"{format_seconds(self.seconds_per_step)} a step, {format_seconds(self.total_seconds)} in all"
        return [
            ("trained parameters", f"{format_count(self.trainable_parameters)} of {format_count(self.parameters)}"),
            ("device memory", against(self.peak_bytes + self.overhead_bytes, self.limit_bytes)),
            *((f"  {category}", format_bytes(size)) for category, size in self.breakdown.items()),
            ("  overhead", format_bytes(self.overhead_bytes)),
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
        lines += ["", *dict.fromkeys([self.verdict, *self.advice]), "", *(f"- {reason}" for reason in self.reasons)]
        return "\n".join(lines).rstrip()
