"""The machine that nbmem runs on: Colab, Kaggle or a notebook, their secrets, Google Drive, disks and the cache."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from nbmem.data_sets import DataSets, paths_of
from nbmem.errors import InputError, RunError

MOUNT_TABLE = Path("/proc/mounts")
DRIVE = Path("/content/drive")
KAGGLE_WORKING = Path("/kaggle/working")
KAGGLE_INPUT = Path("/kaggle/input")
HUB_SCHEME = "hf://"

FREE_DRIVE_BYTES = 15 * 10**9
FREE_HUB_BYTES = 100 * 10**9  # The private storage of a free account, for all its repositories together.

HOW_TO_LOG_IN = "store it with `hf auth login`, or on Colab and Kaggle as a secret called HF_TOKEN"


# Hosted notebooks.


def on_kaggle() -> bool:
    """Return whether this process runs on Kaggle."""
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    """Return whether this process runs on Colab. Kaggle's image is built on Colab's, and has its variable too."""
    return "COLAB_RELEASE_TAG" in os.environ and not on_kaggle()


def in_notebook() -> bool:
    """Return whether this process is a notebook's kernel."""
    return getattr(_ipython_shell(), "kernel", None) is not None


def _ipython_shell() -> Any:
    if "IPython" not in sys.modules:
        return None
    return sys.modules["IPython"].get_ipython()


def _is_colab_kernel() -> bool:
    """Return whether this process can reach Colab's page, which holds the secrets and asks for consent."""
    return "google.colab" in sys.modules and not on_kaggle()


def skip_waiting_cells() -> None:
    """Let the current cell run to its end, and keep "Run all" from going further. Outside a notebook, do nothing.

    Only a cell that fails stops the queue, but raising would lose the `run` of `run = nbmem.train(...)`. So the cell is
    marked as failed once it is over, which is before the kernel replies.
    """
    if not in_notebook():
        return
    shell = _ipython_shell()

    def mark_as_failed(result: Any) -> None:
        shell.events.unregister("post_run_cell", mark_as_failed)
        if result.success:
            result.error_in_exec = RunError("You pressed stop, so any cells that were waiting have not been run.")
            shell.showtraceback((RunError, result.error_in_exec, None))

    shell.events.register("post_run_cell", mark_as_failed)


# The Hugging Face Hub.


def is_on_hub(place: object) -> bool:
    """Return whether `place` is an address on the Hub, such as hf://OWNER/NAME."""
    return str(place).strip().lower().startswith(HUB_SCHEME)


def hub_token() -> str | None:
    """Return the user's token for the Hub. It is looked up afresh, so a new one needs no restart."""
    from huggingface_hub import get_token

    return secret_token() or get_token()


def secret_token() -> str | None:
    """Return the notebook's secret HF_TOKEN, unless the user has logged in another way.

    huggingface_hub never asks Kaggle. It asks Colab once, and keeps the answer even if there was no secret.
    """
    if not (on_kaggle() or _is_colab_kernel()):
        return None
    from huggingface_hub.constants import HF_TOKEN_PATH

    if os.environ.get("HF_TOKEN") or Path(HF_TOKEN_PATH).exists():
        return None
    with contextlib.suppress(Exception):  # Missing, not granted or timed out: these errors share no other base class.
        return "".join(_read_secret("HF_TOKEN").split())  # A pasted token may bring a line break.
    return None


def _read_secret(name: str) -> str:
    if on_kaggle():
        from kaggle_secrets import UserSecretsClient

        return UserSecretsClient().get_secret(name)
    from google.colab import userdata

    return userdata.get(name)


# Google Drive.


def mounted_drives() -> list[Path]:
    """Return the folders at which Google Drive is mounted.

    It asks the mount table, because users may mount Drive anywhere, and a plain folder may have its name.
    """
    if not MOUNT_TABLE.exists():
        return []
    drives = []
    for line in MOUNT_TABLE.read_bytes().splitlines():
        _, mount_point, file_system = line.split()[:3]
        if file_system == b"fuse.drive":
            drives.append(Path(os.fsdecode(mount_point)))
    return drives


def is_on_drive(path: str | os.PathLike | None) -> bool:
    """Return whether `path` is on Google Drive, or will be once that is mounted."""
    return _is_within(path, DRIVE, *mounted_drives())


def needs_mount(path: str | os.PathLike | None) -> bool:
    """Return whether `path` is on Google Drive, and that is not mounted."""
    return _is_within(path, DRIVE) and DRIVE not in mounted_drives()


def _is_within(path: str | os.PathLike | None, *folders: Path) -> bool:
    if path is None:
        return False
    # Links are followed, because `ln -s /content/drive/MyDrive/runs runs` is a habit on Colab.
    real_path = Path(os.path.realpath(Path(path).expanduser()))
    return any(real_path.is_relative_to(folder) for folder in folders)


def mount_for(*settings: DataSets | os.PathLike | None) -> None:
    """Mount Google Drive if one of these paths is on it, and never otherwise: mounting asks the user for consent."""
    if not any(needs_mount(path) for value in settings for path in paths_of(value)):
        return
    if any(DRIVE.glob("*")):
        raise InputError(
            f"{DRIVE} is not Google Drive but a plain folder, which ends with this machine and keeps Drive from being "
            f"mounted. Move it aside with `!mv {DRIVE} {DRIVE}-local`, and try again."
        )
    drive = _colab_drive()
    try:
        drive.mount(str(DRIVE))
    except Exception as error:  # A ValueError, or Colab's own MessageError where consent was refused.
        raise InputError(f"Google Drive was not mounted ({error}). Try again, and allow the access.") from None


def flush_drive() -> None:
    """Wait until Drive has uploaded all that was written, and unmount it. Colab has no way to wait without that."""
    if not mounted_drives():  # Colab would print a line, and return as if it had flushed.
        raise InputError("Google Drive is not mounted, so nothing can be confirmed. Resume the run, which mounts it.")
    drive = _colab_drive()
    try:
        drive.flush_and_unmount()
    except ValueError:
        raise RunError("Google Drive did not finish the upload. Check that it has room, and try again.") from None


def _colab_drive() -> Any:
    if not _is_colab_kernel():
        raise InputError(f"Only a Colab notebook can mount or flush {DRIVE}. Do so in a cell, with google.colab.drive.")
    from google.colab import drive

    return drive


# Disks.


def is_read_only(folder: Path) -> bool:
    """Return whether `folder` exists and cannot be written to."""
    if not folder.exists():
        return False
    has_write_bit = folder.stat().st_mode & 0o222  # `os.access` alone ignores the permissions for root.
    return not (has_write_bit and os.access(folder, os.W_OK))


def nearest_existing(path: str | os.PathLike) -> Path:
    """Return `path` if it exists, or else its nearest parent that does."""
    absolute = Path(path).expanduser().absolute()
    return next(candidate for candidate in (absolute, *absolute.parents) if candidate.exists())


def disk_id(path: str | os.PathLike) -> int:
    """Return the number of the file system that holds `path`, or would hold it."""
    return nearest_existing(path).stat().st_dev


def free_bytes(path: str | os.PathLike) -> int:
    """Return the free room on the disk of `path`. A Drive that is not mounted yet counts as an empty, free one."""
    if needs_mount(path):
        return FREE_DRIVE_BYTES
    return shutil.disk_usage(nearest_existing(path)).free


def held_bytes(folder: Path) -> int:
    """Return the size of all files below `folder`."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


# nbmem's cache.


def cache_home() -> Path:
    """Return the folder of nbmem's cache. The user may have set it to one that holds files of their own."""
    return Path(os.environ.get("NBMEM_CACHE") or "~/.cache/nbmem").expanduser().absolute()


def cache_folder(name: str) -> Path:
    """Create and return a folder in the cache.

    Write into it with `atomic_write(path, shared=True)`, which records the files so that they can be pruned.
    """
    folder = cache_home() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
