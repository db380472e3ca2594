"""The ranks of a run meet, hear the plan, and watch each other, so that one's death ends them all with its cause."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from nbmem.memory import cuda
from nbmem.memory.process_group import ProcessGroup
from nbmem.runs.launcher import launched_ranks

# A rank may wait long for another's download, samples or export. It is the watch that notices a death.
PATIENCE = timedelta(hours=6)
BEAT_S = 0.5
SILENCE_S = 20  # Launchers give the other ranks 30 s after one has died.
SILENCE_AFTER_BREAK_S = 3


class Rendezvous:
    """`report` is given the first failure of any rank, just before this process ends."""

    _store: Any

    def __init__(self, report: Callable[[dict[str, Any]], None]) -> None:
        if not launched_ranks():  # An engine wants a process group even for one rank.
            self.ranks, self._store = ProcessGroup(are_real=True), dist.HashStore()
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            return
        store, index, count = next(dist.rendezvous("env://", timeout=PATIENCE))
        here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
        self.ranks, self._report, self._silence_s = ProcessGroup(count, index, *here, are_real=True), report, SILENCE_S
        prefix = f"nbmem/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(prefix, store)
        # A connection of its own, because one that waits for a key is deaf meanwhile.
        line = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), wait_for_workers=False)
        self._has_left = threading.Event()
        threading.Thread(target=self._watch, args=(dist.PrefixStore(prefix, line),), daemon=True).start()

    def announce(self, plan: dict[str, Any]) -> None:
        self._store.set("plan", json.dumps(plan))

    def hear_plan(self) -> dict[str, Any]:
        return json.loads(self._store.get("plan"))

    def join(self, on_gpu: bool) -> None:
        """Only after planning, which needs the process group's place for a fake one."""
        if on_gpu:
            cuda.choose_gpu(self.ranks.local_index)
        backend, ranks = "cpu:gloo,cuda:nccl" if on_gpu else "gloo", self.ranks
        dist.init_process_group(backend, store=self._store, rank=ranks.index, world_size=ranks.count, timeout=PATIENCE)

    def leave(self) -> None:
        """Together, or the first to go would be taken for dead."""
        self.ranks.wait()
        if launched_ranks():
            self._has_left.set()

    def fail(self, failure: dict[str, Any], is_broken_link: bool) -> dict[str, Any]:
        """Tells the other ranks. A broken link is another rank's death, which the watch will name in a moment."""
        if self.ranks.count == 1:
            return failure
        if is_broken_link:
            self._silence_s = SILENCE_AFTER_BREAK_S
            time.sleep(3 * SILENCE_AFTER_BREAK_S)
        if not failure["is_input_error"] or not self.ranks.is_main:
            failure = failure | {"error": f"Rank {self.ranks.index}: {failure['error']}"}
        self._store.compare_set("failure", "", json.dumps(failure))
        time.sleep(SILENCE_S)  # The watch reads it, and ends this process.
        return failure

    def _watch(self, store: Any) -> None:
        """torch has no heartbeat that would do. A launcher sees only its own machine's ranks, and kills the rest
        without a cause; `monitored_barrier` and NCCL's watchdog act only inside a collective, at its timeout.
        """
        heard: dict[int, tuple[int, float]] = {}  # By rank: its count of beats, and when that last rose.
        watched_s, woke_s = 0.0, time.monotonic()
        while not self._has_left.wait(BEAT_S):
            # A pause of this process is not the others' silence: most likely the whole machine or job stood still.
            watched_s += min(time.monotonic() - woke_s, 4 * BEAT_S)
            woke_s = time.monotonic()
            try:
                for rank in range(self.ranks.count):
                    beats = store.add(f"beats/{rank}", int(rank == self.ranks.index))
                    if not beats or beats != heard.get(rank, (0, 0))[0]:
                        heard[rank] = beats, watched_s
                    elif watched_s - heard[rank][1] > self._silence_s:
                        store.compare_set("failure", "", json.dumps(_death_of(rank)))
                if store.check(["failure"]):
                    self._end(json.loads(store.get("failure")))
            except dist.DistError:
                if not self._has_left.wait(BEAT_S):
                    self._end(_death_of(0))  # Its machine keeps the store.

    def _end(self, failure: dict[str, Any]) -> NoReturn:
        """From this thread, because the main one may wait for ever in a collective."""
        self._report(failure)
        sys.stderr.flush()
        time.sleep(2 * BEAT_S)  # The other ranks are reading the failure too.
        os._exit(1)


def _death_of(rank: int) -> dict[str, Any]:
    cause = "it was killed, most likely for want of host RAM, or its machine was cut off"
    return {"error": f"Rank {rank} ended without a word: {cause}.", "is_input_error": False}


def is_broken_link(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
