"""A run is shown with widgets in a notebook, and with a progress bar anywhere else."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from nbmem.runs.run import Run


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def open_view(run: Run) -> AbstractContextManager[Callable[[], None]]:
    """Gives the function that brings the view up to date. It is called five times a second, and once at the end."""
    if in_notebook():
        from nbmem.ui.live import live_view

        return live_view(run)
    from nbmem.ui.terminal import progress_bar

    return progress_bar(run)
