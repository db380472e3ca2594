import json
import time
from pathlib import Path

import pytest

import nbmem
from nbmem import hardware
from nbmem.api import client, launch
from nbmem.api.run import workers
from nbmem.forecast.trace import Tracer
from nbmem.runs import backup, hub_backup
from nbmem.ui import plots
from nbmem.worker import planning
from nbmem.worker.training import train_and_report

RELEASED = Path(__file__).parent / "released/0.1.0"


@pytest.fixture(scope="session")
def small():
    """A Whisper of 6,000 parameters and five clips, for tests in which the model is beside the point."""
    (model,) = RELEASED.glob("hub/*/snapshots/*")
    return nbmem.Recipe(model, data=RELEASED / "clips", batch_size=2, steps=4, lr=1e-3, sample_share=0)


_tracers = {}


def tracer_for(family, data, machine):
    """Reuse tracers, because the dry runs are most of a small run's time, and the same for the same model and data."""
    key = repr((family.source.name, family.task.from_data, data))
    if key not in _tracers:
        _tracers[key] = Tracer(family, data, machine)
    return _tracers[key]


@pytest.fixture
def in_this_process(monkeypatch):
    """Each transfer's own process would take a second to start."""

    def call(_, function, *arguments):
        return function(*json.loads(json.dumps(arguments, default=str)))

    monkeypatch.setattr(hub_backup, "call_in_subprocess", call)


def wait_until(condition):
    """Wait for another thread. If it never gets there the test fails, rather than going on as if it had."""
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail("The other thread never got there.")
        time.sleep(0.003)


class CopierWatch:
    """Notes how each of the copier's tries ends, so that a test can wait for one."""

    FAILED_TRIES = 4  # After so many in a row, the backup is taken to be out of reach.

    def __init__(self, monkeypatch):
        self._tries = []  # When each began, and whether it succeeded.
        catch_up = backup.Copier.catch_up

        def watched(copier, is_last):
            began_s = time.monotonic()
            succeeded = False
            try:
                catch_up(copier, is_last)
                succeeded = True
            finally:
                self._tries.append((began_s, succeeded))

        monkeypatch.setattr(backup.Copier, "catch_up", watched)

    def wait(self):
        """Wait until the copier has dealt with all that has been written so far."""
        now_s = time.monotonic()

        def has_caught_up():
            outcomes = [succeeded for began_s, succeeded in self._tries if began_s > now_s]
            return any(outcomes) or len(outcomes) >= self.FAILED_TRIES

        wait_until(has_caught_up)


@pytest.fixture
def start(monkeypatch):
    """`nbmem.start`, with the worker's job done in this process.

    The backup's thread races with training, as it does in use. A test that needs every checkpoint to reach the backup
    says `backup_keeps_up`, and training then waits for it. `meanwhile` is called between steps.
    """
    monkeypatch.setattr(plots, "save_plots", lambda _: None)
    monkeypatch.setattr(backup, "POLL_EVERY_S", 0.01)
    monkeypatch.setattr(backup, "LONGEST_PAUSE_S", 0.02)
    monkeypatch.setattr(planning, "Tracer", tracer_for)
    watch = CopierWatch(monkeypatch)

    def start_run(recipe, out, stop_after=None, force=False, meanwhile=lambda run: None, backup_keeps_up=False):
        def work(_stdout, _stderr, _descriptors, job, _ranks):
            asked = nbmem.Recipe(**json.loads(job)["recipe"])
            run = nbmem.Run(json.loads(job)["folder"])
            awaited_steps = {0}

            def should_stop():
                if backup_keeps_up and run.history.saved_step not in awaited_steps:
                    awaited_steps.add(run.history.saved_step)
                    watch.wait()
                meanwhile(run)
                return run.steps == stop_after

            train_and_report(asked, run.folder, hardware.this_cpu(), force, should_stop)

        monkeypatch.setattr(client, "spawn", work)
        return nbmem.start(recipe or launch.asked_of(out), out, force=force)

    yield start_run
    for folder in [folder for folder, worker in workers.items() if worker is None]:
        del workers[folder]
