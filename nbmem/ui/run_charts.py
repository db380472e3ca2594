"""A run's plots side by side, each under its title and above its key: the loss, GPU memory and host RAM."""

from collections.abc import Sequence

from nbmem.runs.estimate import Estimate
from nbmem.runs.history import Event, History
from nbmem.ui.elements import div, gauge, heading, legend, quiet, rank_colour, sizes_legend
from nbmem.ui.markup import memory_title
from nbmem.ui.plots import Chart, draw_host, draw_loss, draw_memory
from nbmem.units import format_bytes

_NO_BAR = '<div style="height:13px"></div>'  # So that a plot without a gauge lines up with the others.


class MemoryCharts:
    """The plots of GPU memory and of host RAM, each under a line with its latest figure."""

    def __init__(self, is_still: bool = False) -> None:
        self._device = Chart(draw_memory, is_still=is_still, x_label="step")
        self._host = Chart(draw_host, is_still=is_still, x_label="step")

    def html(self, steps: Sequence[Event], forecast: Estimate | None) -> str:
        """Draw both anew, as two blocks for a row."""
        latest = steps[-1] if steps else {}
        device_title, host_title = _titles(latest, forecast)
        rank_keys = [
            (rank_colour(rank), f"rank {rank} {format_bytes(size_bytes)}")
            for rank, size_bytes in enumerate(latest.get("rank_peak_bytes", []))
        ]
        keys = sizes_legend(latest.get("breakdown", {})) + legend(rank_keys)
        return (
            f"<div>{device_title}{self._device.html(steps, forecast)}{keys}</div>"
            f"<div>{host_title}{self._host.html(steps, forecast)}</div>"
        )


class RunCharts:
    """The loss, and after it the memory."""

    def __init__(self, is_still: bool = False) -> None:
        self._loss = Chart(draw_loss, is_still=is_still, x_label="step")
        self._memory = MemoryCharts(is_still)

    def html(self, history: History, forecast: Estimate | None) -> str:
        """Draw all three anew, in one row."""
        plot = self._loss.html(history.steps, history.scores, forecast)
        keys = legend([("weights", "on training examples"), ("gradients", "on held-out ones")])  # Keys of `COLOURS`.
        loss = f"<div>{heading('Loss', quiet('lower is better'))}{_NO_BAR}{plot}{keys}</div>"
        return div("row nbmem-charts", loss, self._memory.html(history.steps, forecast))


def _titles(step: Event, forecast: Estimate | None) -> tuple[str, str]:
    title = memory_title(forecast)
    if not step:
        waiting = quiet("from the first step")
        return heading(title, waiting) + _NO_BAR, heading("Host RAM", waiting) + _NO_BAR
    if forecast:
        return (
            gauge(title, step["breakdown"], forecast.limit_bytes, thin=True),
            gauge("Host RAM", {"overhead": step["host_bytes"]}, forecast.host_limit_bytes, thin=True),
        )
    return (
        heading(title, format_bytes(sum(step["breakdown"].values()))),
        heading("Host RAM", format_bytes(step["host_bytes"])),
    )
