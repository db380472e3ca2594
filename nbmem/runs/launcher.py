"""Starting several ranks through accelerate, and detecting those of the user's `torchrun` or `accelerate launch`."""

import math
import os
import socket
from dataclasses import replace

import psutil

from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.recipe import Recipe


def launched_ranks() -> int | None:
    """Return how many ranks there are, if a launcher started this process as one of them."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["WORLD_SIZE"])
    return None


def is_follower() -> bool:
    """Return whether a launcher started this process as any rank but the main one, which is rank 0."""
    return bool(launched_ranks()) and os.environ["RANK"] != "0"


def as_launched(recipe: Recipe, hardware: Hardware) -> tuple[Recipe, Hardware]:
    """Return the recipe and the hardware, adjusted to the user's launcher. Raise if there are too few GPUs."""
    ranks = launched_ranks()
    if ranks:
        if recipe.gpus not in (1, ranks):
            raise InputError(
                f"`gpus` is {recipe.gpus}, but the launcher started {ranks} ranks. Set `gpus={ranks}`.", setting="gpus"
            )
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        recipe = recipe.replace(gpus=ranks)
        hardware = replace(hardware, gpus=min(hardware.gpus, ranks_here), machines=math.ceil(ranks / ranks_here))
    if not hardware.has_room_for(recipe.gpus):
        raise InputError(
            f"`gpus` is {recipe.gpus}, and this machine has {hardware.gpus}. Lower `gpus`, or start each machine's "
            "ranks with torchrun.",
            setting="gpus",
        )
    return recipe, hardware


def launcher_arguments(ranks: int) -> list[str]:
    """Return the arguments that make Python start so many ranks. `-m` and the module that each runs come after."""
    with socket.socket() as probe:  # The system picks a free port.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    # All are stated, so that a config file of the user's for accelerate changes nothing.
    flags = {
        "num_processes": ranks,
        "num_machines": 1,
        "machine_rank": 0,
        "gpu_ids": "all",
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
        "rdzv_backend": "static",
        "mixed_precision": "no",
        "dynamo_backend": "no",
        "num_cpu_threads_per_process": max(1, cores // ranks),
    }
    # `--multi_gpu` starts CPU processes just as well.
    return ["-m", "accelerate.commands.launch", "--multi_gpu", *(f"--{name}={value}" for name, value in flags.items())]
