"""How the ranks of a run meet, get the plan, and end together when one of them fails.

The problem: when one rank dies, the others wait in a collective until its timeout, and the user learns nothing. torch
has no heartbeat that would do. A launcher sees only its own machine's ranks, and kills the rest without a cause.

The method: every rank has a thread that increments its own counter in torch's key-value store twice a second, and reads
the others'. A rank that fails writes the cause under the key `failure`, and so does a rank that sees another's counter
stand still. Only the first such write counts. Every thread that finds the key reports it and ends its process.
"""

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

# A rank may wait long for another's download, samples or export. It is the heartbeat that notices a death.
TIMEOUT = timedelta(hours=6)
BEAT_S = 0.5
SILENCE_S = 20  # A rank that is silent for so long is dead. Launchers give the others 30 s after one has died.
SILENCE_AFTER_BREAK_S = 3  # The same limit, once a broken connection has shown that some rank is dead.


class Rendezvous:
    """This rank's link to the others. `report` is given the first failure of any rank, just before the process ends."""

    _store: Any

    def __init__(self, report: Callable[[dict[str, Any]], None]) -> None:
        self._report = report
        self._silence_s = SILENCE_S
        self._has_left = threading.Event()
        if not launched_ranks():  # FSDP and DeepSpeed want a process group even for one rank.
            self.ranks = ProcessGroup(are_real=True)
            self._store = dist.HashStore()
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            return

        store, index, count = next(dist.rendezvous("env://", timeout=TIMEOUT))
        local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        local_index = int(os.environ.get("LOCAL_RANK", 0))
        self.ranks = ProcessGroup(count, index, local_count, local_index, are_real=True)
        # torchrun keeps its store when it restarts the ranks, so each attempt has keys of its own.
        prefix = f"nbmem/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = dist.PrefixStore(prefix, store)
        # The heartbeat has its own connection, because one that waits for a key can do nothing else meanwhile.
        connection = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), wait_for_workers=False)
        threading.Thread(target=self._beat, args=(dist.PrefixStore(prefix, connection),), daemon=True).start()

    def announce(self, plan: dict[str, Any]) -> None:
        """Give the other ranks the plan, which only the main one makes."""
        self._store.set("plan", json.dumps(plan))

    def wait_for_plan(self) -> dict[str, Any]:
        """Return the plan that the main rank announces."""
        return json.loads(self._store.get("plan"))

    def join(self, on_gpu: bool) -> None:
        """Set up torch's process group. Call it after planning, whose dry runs set up a fake one."""
        backend = "gloo"
        if on_gpu:
            cuda.choose_gpu(self.ranks.local_index)
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend, store=self._store, rank=self.ranks.index, world_size=self.ranks.count, timeout=TIMEOUT
        )

    def leave(self) -> None:
        """Stop the heartbeat, on all ranks together, or the first to go would be taken for dead."""
        self.ranks.wait()
        self._has_left.set()

    def fail(self, failure: dict[str, Any], is_broken_link: bool) -> dict[str, Any]:
        """Tell the other ranks of this one's failure. With several ranks the heartbeat then ends this process."""
        if self.ranks.count == 1:
            return failure
        if is_broken_link:  # The true cause is another rank's death, so the heartbeat gets time to name it first.
            self._silence_s = SILENCE_AFTER_BREAK_S
            time.sleep(3 * SILENCE_AFTER_BREAK_S)
        if not (failure["is_input_error"] and self.ranks.is_main):
            failure = failure | {"error": f"Rank {self.ranks.index}: {failure['error']}"}
        self._store.compare_set("failure", "", json.dumps(failure))
        time.sleep(SILENCE_S)
        return failure

    def _beat(self, store: Any) -> None:
        """Increment this rank's counter and watch the others', until the run leaves or some rank fails."""
        beats = dict.fromkeys(range(self.ranks.count), 0)
        heard_at_s = dict.fromkeys(range(self.ranks.count), 0.0)
        watched_s = 0.0  # A clock that runs only while this thread does.
        woke_at_s = time.monotonic()
        while not self._has_left.wait(BEAT_S):
            # A long pause of this process is not the others' silence: most likely the whole machine stood still.
            watched_s += min(time.monotonic() - woke_at_s, 4 * BEAT_S)
            woke_at_s = time.monotonic()
            try:
                for rank in range(self.ranks.count):
                    count = store.add(f"beats/{rank}", 1 if rank == self.ranks.index else 0)
                    if count == 0 or count != beats[rank]:  # It is still starting, or it is alive.
                        beats[rank] = count
                        heard_at_s[rank] = watched_s
                    elif watched_s - heard_at_s[rank] > self._silence_s:
                        store.compare_set("failure", "", json.dumps(_death_of(rank)))
                if store.check(["failure"]):
                    self._end(json.loads(store.get("failure")))
            except dist.DistError:
                if not self._has_left.wait(BEAT_S):
                    self._end(_death_of(0))  # The store is on its machine.

    def _end(self, failure: dict[str, Any]) -> NoReturn:
        """End the process from the heartbeat's thread, because the main thread may wait for ever in a collective."""
        self._report(failure)
        sys.stderr.flush()
        time.sleep(2 * BEAT_S)  # The other ranks are reading the failure too.
        os._exit(1)


def _death_of(rank: int) -> dict[str, Any]:
    cause = "it was killed, most likely for want of host RAM, or its machine was cut off"
    return {"error": f"Rank {rank} ended without a word: {cause}.", "is_input_error": False}


def is_broken_link(error: BaseException) -> bool:
    """Return whether an error only says that the connection to another rank is lost."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
