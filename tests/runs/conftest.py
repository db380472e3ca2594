import json
import time
from pathlib import Path

import pytest

import nbmem
from nbmem import hardware
from nbmem.api import client, launch
from nbmem.api.run import workers
from nbmem.forecast.trace import Tracer
from nbmem.runs import backup
from nbmem.training import loop
from nbmem.ui import plots
from nbmem.worker import planning
from nbmem.worker.training import train_and_report

RELEASED = Path(__file__).parent / "released/0.1.0"


@pytest.fixture(scope="session")
def small():
    """A Whisper of 6,000 parameters and five clips, for tests in which the model is beside the point."""
    (model,) = RELEASED.glob("hub/*/snapshots/*")
    return nbmem.Recipe(model, data=RELEASED / "clips", batch_size=2, steps=4, lr=1e-3, sample_share=0)


def tracer_for(family, data, machine, tracers={}):  # noqa: B006
    """The dry runs are most of a small run's time, and the same for the same model and data."""
    key = repr((family.source.name, family.task.from_data, data))
    return tracers.get(key) or tracers.setdefault(key, Tracer(family, data, machine))


@pytest.fixture
def start(monkeypatch):
    """nbmem.start, with its worker's job done in this process. After each checkpoint the copier may catch up."""
    monkeypatch.setattr(plots, "save_plots", lambda _: None)
    monkeypatch.setattr(backup, "POLL_EVERY_S", 0.01)
    monkeypatch.setattr(planning, "Tracer", tracer_for)
    write_checkpoint, catch_up, copying = loop.Loop._write_checkpoint, backup.FolderCopier._catch_up, set()

    def catch_up_in_sight(self, is_last):
        copying.add(self)
        try:
            catch_up(self, is_last)
        finally:
            copying.remove(self)

    def write_and_wait(self):
        write_checkpoint(self)
        deadline, history = time.monotonic() + 2, nbmem.Run(self.folder.path).history
        while history.refresh().backup.get("step", self._step) < self._step and time.monotonic() < deadline:
            time.sleep(0.01)
        while copying and time.monotonic() < deadline:  # The records are copied after the step is reported.
            time.sleep(0.003)

    monkeypatch.setattr(loop.Loop, "_write_checkpoint", write_and_wait)
    monkeypatch.setattr(backup.FolderCopier, "_catch_up", catch_up_in_sight)

    def run(recipe, out, stop_after=None, force=False, meanwhile=lambda run: None):
        def work(_, __, ___, job, ranks):
            def should_stop():
                meanwhile(run)
                return run.steps == stop_after

            asked, run = nbmem.Recipe(**json.loads(job)["recipe"]), nbmem.Run(json.loads(job)["folder"])
            train_and_report(asked, run.folder, hardware.this_cpu(), force, should_stop)

        monkeypatch.setattr(client, "spawn", work)
        return nbmem.start(recipe or launch.asked_of(out), out, force=force)

    yield run
    for folder in [folder for folder, worker in workers.items() if worker is None]:
        del workers[folder]
