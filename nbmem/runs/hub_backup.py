"""A run's copy in a private repository of the Hugging Face Hub, laid out as a copy in a folder is.

A commit arrives whole or not at all, so one checkpoint there is enough. The history is squashed after each, because the
files of older commits would count against the user's storage.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.errors import InputError, RunError
from nbmem.files import link_or_copy, remove
from nbmem.hub import REPOSITORY, call_in_subprocess, writing_to_hub
from nbmem.runs import checkpoints
from nbmem.runs.backup import Claim, Copier, owner_of, result_folder
from nbmem.runs.folder import RunFolder, write_record

NOTE = "backup.json"
_OWN_FOLDERS = "saves/", "model/", "lora/", "samples/"


@dataclass(frozen=True)
class HubCopy:
    repository: str

    @classmethod
    def at(cls, address: str) -> "HubCopy":
        if not REPOSITORY.fullmatch(name := address.strip()[len(places.HUB_SCHEME) :].rstrip("/")):
            raise InputError(f"{address} names no repository. Give hf://OWNER/NAME, such as hf://my-name/whisper-run.")
        return cls(name)

    def __str__(self) -> str:
        return places.HUB_SCHEME + self.repository

    @property
    def mirror(self) -> RunFolder:
        """What has been fetched of it."""
        return RunFolder(places.cache_folder("hub") / self.repository.replace("/", "--"))

    def fetch_records(self) -> None:
        """Enough to tell which run it holds and how far that is. It refuses a repository that is not for this."""
        remove(self.mirror.path)
        with self._api() as api:
            names, revision = self._listing(api)
            for name in names:
                if not name.startswith(_OWN_FOLDERS) or name.endswith(checkpoints.MANIFEST):
                    api.hf_hub_download(self.repository, name, revision=revision, local_dir=self.mirror.path)

    def create(self) -> None:
        """Which also shows that the token may write."""
        with self._api() as api:
            api.create_repo(self.repository, private=True, exist_ok=True)

    def fetch_checkpoints(self) -> None:
        call_in_subprocess(f"download from {self}", _download, self.repository, self.mirror.path)

    def claim(self, files: RunFolder) -> None:
        """The latest start has it. A machine that is still training the same run finds that out at its next commit."""
        from huggingface_hub import CommitOperationAdd

        with self._api() as api, tempfile.TemporaryDirectory() as folder:
            write_record(Claim(*owner_of(files), 0, {}), note := Path(folder, NOTE))
            api.create_commit(self.repository, [CommitOperationAdd(NOTE, note.read_bytes())], commit_message="Start")

    @contextlib.contextmanager
    def _api(self) -> Iterator[Any]:
        with writing_to_hub(self.repository, f"The backup in {self}") as api:
            yield api

    def _listing(self, api: Any) -> tuple[list[str], str | None]:
        """Its files and its revision. It has none before it is made."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            info = api.model_info(self.repository)
        except RepositoryNotFoundError:
            return [], None
        names = [one.rfilename for one in info.siblings or () if one.rfilename != ".gitattributes"]
        if not info.private:
            raise InputError(
                f"{self} is public, and a backup holds your samples and settings. Name a private or a new one."
            )
        if names and NOTE not in names:
            raise InputError(
                f"{self} holds other files, and a backup would erase their history. Name a new repository."
            )
        return names, info.sha


class HubCopier(Copier):
    def __init__(self, files: RunFolder, copy: HubCopy) -> None:
        super().__init__(files, str(copy))
        self._copy, self._staged = copy, RunFolder(files.upload)
        if (earlier := self._history.backup).get("folder") == str(copy):
            self._state |= {key: earlier[key] for key in ("step", "confirmed_step")}

    def _catch_up(self, is_last: bool) -> None:
        history = self._history.refresh()
        step, newest = history.saved_step, self._newest()
        if not (history.is_planned and newest.exists() and (is_last or step != self._state["step"])):
            return
        try:
            has_result = self._stage(newest, is_last)
            call_in_subprocess(
                f"upload to {self._copy}", _upload, self._copy.repository, self._staged.path, f"Step {step}"
            )
        finally:
            remove(self._staged.path)
        self._report(step=step, confirmed_step=step, model=has_result, problem="")

    def _stage(self, newest: Path, is_last: bool) -> bool:
        """As hard links, which outlast the pruning of the run's own checkpoints. Says whether the result is there."""
        files, staged = self._files, self._staged
        remove(staged.path)
        shutil.copytree(newest, staged.saves / newest.name, copy_function=link_or_copy)
        checkpoint = checkpoints.Checkpoint.open(staged.saves / newest.name)
        if not all((checkpoint.folder / name).exists() for name in checkpoint.manifest["sha256"]):
            raise OSError("The checkpoint was replaced before it could be sent")
        if (best := files.saves / checkpoints.BEST).exists():
            shutil.copytree(best, staged.saves / best.name, copy_function=link_or_copy)
            if not checkpoints.verified(staged.saves / best.name):
                raise OSError("The best checkpoint was replaced before it could be sent")
        sizes, records = self._result_sizes() if is_last else {}, self._records()
        for file in [*records, *self._views(), *(result_folder(files) / name for name in sizes)]:
            (target := staged.path / file.relative_to(files.path)).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copyfile if file in records else link_or_copy)(file, target)  # The events are still growing.
        write_record(Claim(*owner_of(files), 0, sizes), staged.backup_note)
        return bool(sizes)


def _upload(repository: str, folder: str, message: str) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    copy, staged = HubCopy(repository), RunFolder(folder)
    files = {file.relative_to(folder).as_posix(): file for file in staged.path.rglob("*") if file.is_file()}
    with copy._api() as api, tempfile.TemporaryDirectory() as scratch:
        names, revision = copy._listing(api)
        if NOTE not in names:
            raise RunError(f"The copy in {copy} is gone. Stop the run and resume it, to make a new one")
        api.hf_hub_download(repository, NOTE, revision=revision, local_dir=scratch)
        theirs, ours = Claim.read(RunFolder(scratch)), Claim.read(staged)
        if not (theirs and ours and theirs.owner == ours.owner):
            raise RunError(f"Another start of a run has taken {copy}. Set another backup")
        gone = [CommitOperationDelete(name) for name in names if name.startswith(_OWN_FOLDERS) and name not in files]
        added = [CommitOperationAdd(name, file) for name, file in files.items()]
        api.create_commit(repository, [*gone, *added], commit_message=message, parent_commit=revision)
        api.super_squash_history(repository, commit_message=message)


def _download(repository: str, folder: str) -> None:
    with (copy := HubCopy(repository))._api() as api:
        names, revision = copy._listing(api)
        for name in names:
            if name.startswith(("saves/", "samples/")):
                api.hf_hub_download(repository, name, revision=revision, local_dir=folder)
