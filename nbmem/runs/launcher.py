"""Several ranks: started by us through accelerate, or by the user's own `torchrun` or `accelerate launch`."""

import os
import socket
from dataclasses import replace

import psutil

from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.recipe import Recipe


def launched_ranks() -> int | None:
    """How many ranks there are, if a launcher started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def is_follower() -> bool:
    return bool(launched_ranks()) and os.environ["RANK"] != "0"


def as_launched(recipe: Recipe, hardware: Hardware) -> tuple[Recipe, Hardware]:
    """With as many ranks and machines as the user's launcher has, if there is one."""
    if ranks := launched_ranks():
        if recipe.gpus not in (1, ranks):
            raise InputError(f"gpus is {recipe.gpus}, but the launcher started {ranks} ranks. Set gpus={ranks}.")
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        recipe = recipe.replace(gpus=ranks)
        hardware = replace(hardware, gpus=min(hardware.gpus, ranks_here), machines=-(-ranks // ranks_here))
    if not hardware.has_room_for(recipe.gpus):
        raise InputError(
            f"gpus is {recipe.gpus}, and this machine has {hardware.gpus}. Lower gpus, or start each machine's ranks "
            "with torchrun."
        )
    return recipe, hardware


def launcher_arguments(ranks: int) -> list[str]:
    """For Python, before `-m` and the module that each rank runs. `--multi_gpu` starts CPU processes just as well."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    flags = {
        **{"num_processes": ranks, "num_machines": 1, "machine_rank": 0, "gpu_ids": "all"},
        **{"main_process_ip": "127.0.0.1", "main_process_port": port, "rdzv_backend": "static"},
        **{"mixed_precision": "no", "dynamo_backend": "no", "num_cpu_threads_per_process": max(1, cores // ranks)},
    }
    return ["-m", "accelerate.commands.launch", "--multi_gpu", *(f"--{name}={value}" for name, value in flags.items())]
