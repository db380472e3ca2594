"""The processes (ranks) of one run, and what passes between them."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nbmem.memory.torch_compat import on_host

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """This rank's view of the group. Every rank must make the same calls in the same order."""

    count: int = 1
    index: int = 0
    local_count: int = 1  # Of the ranks on this machine.
    local_index: int = 0
    are_real: bool = False  # Alone, or in a dry run, there is nobody to talk to and nothing is sent.

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes to the run's folder."""
        return self.index == 0

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Start an all-reduce (a sum) of a device tensor, in place. Call the result to wait for it."""
        if not self.are_real:
            return lambda: None
        return dist.all_reduce(tensor, async_op=True).wait

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce (sum) a device tensor in place, and return it."""
        wait = self.start_sum(tensor)
        wait()
        return tensor

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrite a tensor with the main rank's."""
        if self.are_real:
            dist.broadcast(tensor, 0)

    def join(self, piece: Tensor, size: int) -> Tensor:
        """Return every rank's flat piece, padded with zeros to `size`, as the rows of a matrix on the host."""
        with on_host():
            rows = torch.zeros(self.count, size, dtype=piece.dtype, device="cpu")
            rows[self.index, : len(piece)] = piece
            if self.are_real:
                dist.all_gather(list(rows), rows[self.index].clone())
        return rows

    def gather(self, value: Any) -> list:
        """Return every rank's value. It is sent as JSON, because `all_gather_object` would unpickle what arrives."""
        if not self.are_real:
            return [value] * self.count
        with on_host():
            text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
            longest = int(self.join(torch.tensor([len(text)]), 1).max())
            return [json.loads(row.numpy().tobytes().rstrip(b"\0")) for row in self.join(text, longest)]

    def broadcast(self, value: T) -> T:
        """Return the main rank's value. Use it for any decision based on a clock or a file, so that ranks agree."""
        return self.gather(value)[0]

    def wait(self) -> None:
        """Wait until every rank has come this far."""
        self.gather(None)

    def in_rounds(self, own: Sequence[T], each_round: Callable[[int, int], None]) -> Iterator[T]:
        """Yield this rank's share of some work, an item in each round.

        `each_round(done, total)` counts the items of all ranks. Every rank calls it equally often, even if its share is
        smaller, so it may talk to the others.
        """
        sizes = self.gather(len(own))
        for turn in range(max(sizes)):
            done = sum(min(size, turn) for size in sizes)
            each_round(done, sum(sizes))
            if turn < len(own):
                yield own[turn]


ALONE = ProcessGroup()
