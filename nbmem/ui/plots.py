"""The plots, drawn with matplotlib."""

from pathlib import Path


def save_plots(folder: Path) -> None:
    """Writes memory.png and loss.png into a run's folder."""
