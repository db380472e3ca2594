"""The requests to the Hub for one backup: downloads, commits, and freeing the room of files that a commit replaced.

Removing a large file in a commit frees no storage, and squashing the history frees it only within 36 hours. A run that
writes a checkpoint every ten minutes would fill the account long before that. So after each commit, the large files
that it superseded are deleted permanently.

That cannot be undone, so a file is deleted only if all of this holds:

- It was uploaded under a name that is nbmem's own.
- No branch, tag or pull request of the repository holds its content, under any name.
- The backup was still this run's after the file had been listed. A run that takes the backup over claims it before it
  uploads anything, so none of its files can be on that list.
"""

import contextlib
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem import places
from nbmem.cache_ledger import files_under
from nbmem.errors import InputError, RunError
from nbmem.files import NoRoom
from nbmem.hub import Snapshot, writing_to_hub
from nbmem.runs import checkpoints, own_files
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.own_files import CLAIM, Part
from nbmem.runs.remote import Claim, Owner

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_EXPORT_MANIFESTS = [f"{folder}/{Export.NAME}" for folder in own_files.EXPORT_FOLDERS]


def create(repository: str) -> None:
    """Make the private repository if it is new. That also shows whether the token may write."""
    with _client(repository) as api:
        api.create_repo(repository, private=True, exist_ok=True)


def download_records(repository: str, into: RunFolder) -> None:
    """Download the backup's records and its checkpoints' manifests, if the repository exists."""
    with _client(repository) as api:
        head = _head(api, repository)
        names = []
        for name in head.files:
            part = own_files.part_of(name, ())
            if part is Part.RECORD or (part and name.endswith(f"/{checkpoints.MANIFEST}")):
                names.append(name)
        _download(api, repository, head, names, into.path)
    if head.files and not Claim.read(into):  # Its backup.json is another program's.
        raise _holds_other_files(repository)


def download_checkpoints(repository: str, into: str) -> None:
    """Download the backup's checkpoints and samples. This runs in a process of its own."""
    with _client(repository) as api:
        head = _head(api, repository)
        names = [name for name in head.files if own_files.part_of(name, ()) in (Part.CHECKPOINT, Part.BEST, Part.VIEW)]
        _download(api, repository, head, names, Path(into))


def claim(repository: str, run: RunFolder) -> None:
    """Make the backup this run's. A machine that is still training the same run finds out at its next commit."""
    from huggingface_hub import CommitOperationAdd

    with _client(repository) as api, tempfile.TemporaryDirectory() as folder:
        head = _head(api, repository)
        earlier = RunFolder(folder)
        _download(api, repository, head, head.files.keys() & {CLAIM, *_EXPORT_MANIFESTS}, earlier.path)
        Claim.for_start(run, earlier, lasts_s=0).write(earlier)
        addition = CommitOperationAdd(CLAIM, earlier.backup_note.read_bytes())
        api.create_commit(repository, [addition], commit_message="Start", parent_commit=head.commit)


def commit(
    repository: str, staged: str, owner: Sequence, replaces: Collection[str], model: dict[str, int] | None
) -> str | None:
    """Commit the files in the folder `staged`, and free the room of what they replace.

    `replaces` holds the parts whose other files are removed. Unless `model` is None, it becomes the claim's list of
    exported files.

    This runs in a process of its own, and an error loses its class on the way back. So a full quota is not raised: its
    message is returned.
    """
    ours = Owner(*owner)
    try:
        _commit(repository, RunFolder(staged), ours, replaces, model)
    except NoRoom as first_refusal:
        # A killed process or an earlier release may have left superseded files behind.
        if not _delete_superseded(repository, ours):
            return str(first_refusal)
        try:
            _commit(repository, RunFolder(staged), ours, replaces, model)
        except NoRoom as second_refusal:
            return str(second_refusal)
    with contextlib.suppress(InputError, RunError):  # The commit has arrived, and the next one tries this again.
        _delete_superseded(repository, ours)
    return None


def _commit(
    repository: str, staged: RunFolder, owner: Owner, replaces: Collection[str], model: dict[str, int] | None
) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    with _client(repository) as api:
        head, claim = _claimed_head(api, repository, owner)
        names = [own_files.name_of(file, staged) for file in files_under(staged.path)]
        new_results = [name for name in names if not own_files.part_of(name, claim.results)]
        for name in new_results:
            if name in head.files:
                raise RunError(f"{name} in {repository} is not nbmem's, and the model would replace it. Rename it")
        if model is not None:
            staged.path.mkdir(exist_ok=True)
            replace(claim, model=model, results=sorted([*claim.results, *new_results])).write(staged)
            names = sorted({*names, CLAIM})

        replaced = [name for name in head.files if own_files.part_of(name, claim.results) in replaces]
        deletions = [CommitOperationDelete(name) for name in replaced if name not in names]
        additions = [CommitOperationAdd(name, staged.path / name) for name in names]
        if deletions or additions:
            # With `parent_commit`, the Hub refuses this commit if another has come since the claim was read.
            api.create_commit(
                repository, [*deletions, *additions], commit_message="Update the backup", parent_commit=head.commit
            )


def _delete_superseded(repository: str, owner: Owner) -> bool:
    """Permanently delete this backup's large files that nothing refers to. Return whether there were any."""
    with _client(repository) as api:
        stored = list(api.list_lfs_files(repository))  # Before the claim is read: see the rules above.
        head, claim = _claimed_head(api, repository, owner)
        other_refs = _other_refs(api, repository)
        snapshots = [head, *other_refs]
        live_hashes = {digest for snapshot in snapshots for digest in snapshot.files.values()}
        # Where the Hub gives no hash for a file, any version of it may be the live one.
        unhashed = {name for snapshot in snapshots for name, digest in snapshot.files.items() if not digest}

        own = [file for file in stored if own_files.part_of(file.filename, claim.results)]
        superseded = [file for file in own if file.file_oid not in live_hashes and file.filename not in unhashed]
        if superseded:
            api.permanently_delete_lfs_files(repository, superseded)

        # Old commits are of no use without their files. But keep the history if it has any of the user's work.
        has_only_own_files = len(own) == len(stored) and all(
            own_files.part_of(name, claim.results) for name in head.files
        )
        if has_only_own_files and not other_refs:
            api.super_squash_history(repository, commit_message="Update the backup")
    return bool(superseded)


def _other_refs(api: "HfApi", repository: str) -> list[Snapshot]:
    """Return the files of every branch but the main one, and of every tag and pull request."""
    refs = api.list_repo_refs(repository, include_pull_requests=True)
    snapshots = []
    for ref in [*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or [])]:
        if ref.ref != "refs/heads/main":
            snapshot = Snapshot.of(api, repository, ref.target_commit)
            if not snapshot:
                raise RunError(f"The Hub did not list {ref.name} of {repository}. Try again later.")
            snapshots.append(snapshot)
    return snapshots


def _client(repository: str) -> contextlib.AbstractContextManager["HfApi"]:
    return writing_to_hub(repository, f"The backup in {places.HUB_SCHEME}{repository}")


def _head(api: "HfApi", repository: str) -> Snapshot:
    """Return the repository's current files, or none if it does not exist. Raise if it is no place for a backup."""
    address = places.HUB_SCHEME + repository
    head = Snapshot.of(api, repository) or Snapshot(commit=None, is_private=True, files={})
    if not head.is_private:
        raise InputError(
            f"{address} is public, and a backup holds your samples and settings. Name a private or a new one.",
            setting="backup",
        )
    if head.files and CLAIM not in head.files:
        raise _holds_other_files(repository)
    return head


def _holds_other_files(repository: str) -> InputError:
    return InputError(
        f"{places.HUB_SCHEME}{repository} holds other files, and a backup needs its own repository. Name a new one.",
        setting="backup",
    )


def _claimed_head(api: "HfApi", repository: str, owner: Owner) -> tuple[Snapshot, Claim]:
    """Return the repository's current files and its claim. Raise unless the claim is still this owner's."""
    address = places.HUB_SCHEME + repository
    head = _head(api, repository)
    if CLAIM not in head.files:
        raise RunError(f"The copy in {address} is gone. Stop the run and resume it, to make a new one")
    with tempfile.TemporaryDirectory() as folder:
        _download(api, repository, head, [CLAIM], Path(folder))
        claim = Claim.read(RunFolder(folder))
    if not claim or claim.owner != owner:
        raise RunError(f"Another start of a run has taken {address}. Set another `backup`")
    return head, claim


def _download(api: "HfApi", repository: str, head: Snapshot, names: Iterable[str], folder: Path) -> None:
    for name in names:
        api.hf_hub_download(repository, name, revision=head.commit, local_dir=folder)
