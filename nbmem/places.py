"""Where nbmem runs (Colab, Kaggle, a notebook), their secrets, the folders that outlast them, and its own cache."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from nbmem.errors import InputError, RunError

MOUNT_TABLE, DRIVE = Path("/proc/mounts"), Path("/content/drive")
FREE_DRIVE_BYTES, FREE_HUB_BYTES = 15 * 10**9, 100 * 10**9  # The second is a free account's private storage.
HUB_SCHEME = "hf://"
KAGGLE_WORKING, KAGGLE_INPUT = Path("/kaggle/working"), Path("/kaggle/input")
HOW_TO_LOG_IN = "store it with `hf auth login`, or on Colab and Kaggle as a secret called HF_TOKEN"


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    """Kaggle's image is built on Colab's, and has its variable too."""
    return "COLAB_RELEASE_TAG" in os.environ and not on_kaggle()


def in_notebook() -> bool:
    return getattr(_shell(), "kernel", None) is not None


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def skip_waiting_cells() -> None:
    """After the stop button: this cell runs to its end, and Run all goes no further. Outside a notebook, nothing.

    Only a cell that fails stops the queue, but raising would lose the `run` of `run = nbmem.train(...)`. So the cell is
    marked as failed once it is over, which is before the kernel replies.
    """

    def fail(result: Any) -> None:
        shell.events.unregister("post_run_cell", fail)
        if result.success:
            result.error_in_exec = RunError("You pressed stop, so any cells that were waiting have not been run.")
            shell.showtraceback((RunError, result.error_in_exec, None))

    if in_notebook():
        (shell := _shell()).events.register("post_run_cell", fail)


def hub_token() -> str | None:
    """The user's token for the Hugging Face Hub, as it is now."""
    from huggingface_hub import get_token

    return secret_token() or get_token()


def secret_token() -> str | None:
    """The notebook's secret HF_TOKEN, unless the user has logged in otherwise.

    huggingface_hub never asks Kaggle. It asks Colab once, and keeps the answer even if that was "none".
    """
    if not (on_kaggle() or _is_colab_kernel()):
        return None
    from huggingface_hub.constants import HF_TOKEN_PATH

    if os.environ.get("HF_TOKEN") or Path(HF_TOKEN_PATH).exists():
        return None
    with contextlib.suppress(Exception):  # Missing, not granted or timed out: these errors share no other base class.
        if on_kaggle():
            from kaggle_secrets import UserSecretsClient

            return "".join(UserSecretsClient().get_secret("HF_TOKEN").split())
        from google.colab import userdata

        return "".join(userdata.get("HF_TOKEN").split())  # A pasted token may bring a line break.
    return None


def _is_colab_kernel() -> bool:
    """Only the kernel can reach the page, which holds the secrets and asks for consent."""
    return "google.colab" in sys.modules and not on_kaggle()


def mounted_drives() -> list[Path]:
    """Users may mount it anywhere. A folder that only has its name is on the machine's disk, and is lost with it."""
    mounts = [line.split() for line in MOUNT_TABLE.read_bytes().splitlines()] if MOUNT_TABLE.exists() else []
    return [Path(os.fsdecode(one[1])) for one in mounts if one[2] == b"fuse.drive"]


def _is_within(path: str | os.PathLike | None, *folders: Path) -> bool:
    """Through links too: `ln -s /content/drive/MyDrive/runs runs` is a habit on Colab."""
    return path is not None and any(map(Path(os.path.realpath(Path(path).expanduser())).is_relative_to, folders))


def is_on_drive(path: str | os.PathLike | None) -> bool:
    return _is_within(path, DRIVE, *mounted_drives())


def is_on_hub(place: object) -> bool:
    return str(place).strip().lower().startswith(HUB_SCHEME)


def _needs_mount(path: str | os.PathLike | None) -> bool:
    return _is_within(path, DRIVE) and DRIVE not in mounted_drives()


def mount_for(*paths: str | os.PathLike | None) -> None:
    """Only if the user named a path there, because it asks for their consent in the page."""
    if not any(map(_needs_mount, paths)):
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
    """The one way to know that everything written is uploaded. It unmounts."""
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


def is_read_only(folder: Path) -> bool:
    return folder.exists() and not (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222)


def _nearest_existing(path: str | os.PathLike) -> Path:
    folder = Path(path).expanduser().absolute()
    return next(one for one in (folder, *folder.parents) if one.exists())


def disk_id(path: str | os.PathLike) -> int:
    """Of the filesystem that holds `path`, or would."""
    return _nearest_existing(path).stat().st_dev


def free_bytes(path: str | os.PathLike) -> int:
    """On the disk that holds `path`, or would."""
    return FREE_DRIVE_BYTES if _needs_mount(path) else shutil.disk_usage(_nearest_existing(path)).free


def held_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def cache_home() -> Path:
    return Path(os.environ.get("NBMEM_CACHE") or "~/.cache/nbmem").expanduser()


def cache_folder(name: str) -> Path:
    (folder := cache_home() / name).mkdir(parents=True, exist_ok=True)
    return folder
