"""The processes of one run, and what passes between them."""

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
    """Every rank must make the same calls in the same order. Alone, or in a dry run, nothing is sent."""

    count: int = 1
    index: int = 0
    local_count: int = 1  # On this machine.
    local_index: int = 0
    are_real: bool = False

    @property
    def is_main(self) -> bool:
        """Whether this is the one that writes to the run's folder."""
        return self.index == 0

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Adds up a tensor of the device in place. Call the result before reading it."""
        return dist.all_reduce(tensor, async_op=True).wait if self.are_real else lambda: None

    def sum(self, tensor: Tensor) -> Tensor:
        self.start_sum(tensor)()
        return tensor

    def broadcast_tensor(self, tensor: Tensor) -> None:
        if self.are_real:
            dist.broadcast(tensor, 0)

    def join(self, piece: Tensor, size: int) -> Tensor:
        """Every rank's flat piece, padded to `size`, as the rows of a matrix on the host."""
        with on_host():
            rows = torch.zeros(self.count, size, dtype=piece.dtype, device="cpu")
            rows[self.index, : len(piece)] = piece
            if self.are_real:
                dist.all_gather(list(rows), rows[self.index].clone())
        return rows

    def gather(self, value: Any) -> list:
        """Every rank's value. It travels as JSON, because torch's own way is to unpickle what arrives."""
        if not self.are_real:
            return [value] * self.count
        with on_host():
            text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
            longest = int(self.join(torch.tensor([len(text)]), 1).max())
            return [json.loads(row.numpy().tobytes().rstrip(b"\0")) for row in self.join(text, longest)]

    def broadcast(self, value: T) -> T:
        """For whatever is decided by a clock or by files."""
        return self.gather(value)[0]

    def wait(self) -> None:
        self.gather(None)

    def in_rounds(self, own: Sequence[T], each_round: Callable[[int, int], None]) -> Iterator[T]:
        """This rank's share of some work. `each_round(done, total)` is called as often on every rank."""
        sizes = self.gather(len(own))
        for turn in range(max(sizes)):
            each_round(sum(min(size, turn) for size in sizes), sum(sizes))
            yield from own[turn : turn + 1]


ALONE = ProcessGroup()
