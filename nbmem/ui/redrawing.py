"""When and on which thread the notebook's views are redrawn.

Colab loses whatever a background thread does to a widget, so no threads are used on Colab.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from IPython import get_ipython

from nbmem.errors import InputError
from nbmem.places import in_notebook, on_colab

_polling: list[threading.Event] = []  # Setting one ends the thread of an earlier call of `every`.


def every(seconds: float, look: Callable[[], None]) -> None:
    """Call `look` every so many seconds on a thread, until this is called again. On Colab it follows each cell."""
    if not in_notebook():
        return
    while _polling:
        _polling.pop().set()
    replaced = threading.Event()
    _polling.append(replaced)

    def look_once() -> None:
        with contextlib.suppress(OSError, InputError):  # Files come and go.
            look()

    def keep_looking() -> None:
        while not replaced.wait(seconds):
            look_once()

    def after_a_cell(_result: object) -> None:
        if not replaced.is_set():
            look_once()

    if on_colab():
        get_ipython().events.register("post_run_cell", after_a_cell)
    else:
        threading.Thread(target=keep_looking, name="nbmem", daemon=True).start()


class Latest:
    """Does one job at a time on a thread, and drops a waiting job when a newer one comes.

    On Colab the caller does each job itself, at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted: Callable[[], None] | None = None

    def do(self, job: Callable[[], None]) -> None:
        """Have this job done, in place of any that is still waiting."""
        self._wanted = job
        if on_colab():
            job()
        else:
            threading.Thread(target=self._run_if_still_wanted, args=(job,), name="nbmem", daemon=True).start()

    def _run_if_still_wanted(self, job: Callable[[], None]) -> None:
        with self._lock:
            if job is self._wanted:
                job()


class Throttle:
    """Limits redrawing to a share of one CPU core, by waiting in proportion to the time that a redraw takes."""

    def __init__(self, core_share: float, shortest_wait_s: float = 0.5) -> None:
        self._core_share = core_share
        self._shortest_wait_s = shortest_wait_s
        self._due_s = 0.0
        self._last_cost_s = 0.0
        self._drawn_state: object = None

    def draw(self, state: object, drawing: Callable[[], None], at_once: bool = False) -> None:
        """Call `drawing` if `state` differs from the one last drawn, and it is time or `at_once` is set."""
        is_due = at_once or time.monotonic() >= self._due_s
        if state == self._drawn_state or not is_due:
            return
        started_s = time.thread_time()
        drawing()
        cost_s = time.thread_time() - started_s
        # The lesser of two costs counts, so that loading a font once does not freeze the view for a minute.
        wait_s = max(self._shortest_wait_s, min(cost_s, self._last_cost_s) / self._core_share)
        self._drawn_state = state
        self._last_cost_s = cost_s
        self._due_s = time.monotonic() + wait_s
