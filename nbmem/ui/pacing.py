"""When the notebook's work is done: slow jobs aside, and drawing seldom enough to leave the cores to training."""

import threading
import time
from collections.abc import Callable

from nbmem.hardware import on_colab


class Latest:
    """Does one job at a time on a thread, and drops those that a newer one overtakes while they wait.

    Colab loses what a thread does to a widget, so there the job is done at once, by the caller.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._wanted: Callable[[], None] | None = None

    def do(self, job: Callable[[], None]) -> None:
        self._wanted = job
        if on_colab():
            job()
        else:
            threading.Thread(target=self._in_turn, args=(job,), name="nbmem", daemon=True).start()

    def _in_turn(self, job: Callable[[], None]) -> None:
        with self._turn:
            if job is self._wanted:
                job()


class Throttle:
    """Holds a drawing to a share of one core, by waiting in proportion to what it costs."""

    def __init__(self, core_share: float, shortest_wait_s: float = 0.5) -> None:
        self._core_share, self._shortest_wait_s = core_share, shortest_wait_s
        self._due_s = self._cost_s = 0.0
        self._drawn: object = None

    def draw(self, state: object, drawing: Callable[[], None], at_once: bool = False) -> None:
        """Nothing is drawn for the state that was drawn last."""
        if state == self._drawn or not (at_once or time.monotonic() >= self._due_s):
            return
        started_s = time.thread_time()
        drawing()
        cost_s = time.thread_time() - started_s
        # The lesser of two, so that loading a font or collecting garbage does not freeze the view for a minute.
        wait_s = max(self._shortest_wait_s, min(cost_s, self._cost_s) / self._core_share)
        self._drawn, self._cost_s, self._due_s = state, cost_s, time.monotonic() + wait_s
