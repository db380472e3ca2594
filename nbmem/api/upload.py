"""Sending a run's model to a repository on the Hugging Face Hub.

The repository may be the user's own, with their files in it, and the export's folder may hold their files too. So:

- Only the files in the export's manifest are sent, with a model card.
- Nothing goes to a public repository without `public`, and a private one is never made public.
- A file there is replaced or removed only if nbmem uploaded it and nobody has changed it since. The model card ends in
  a comment with the SHA-256 of each uploaded file and of the card itself, which is how the next upload can tell.
- The user's own README.md always stays. The card then goes beside it.
"""

import hashlib
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.api.model_card import model_card
from nbmem.errors import InputError
from nbmem.files import sha256
from nbmem.hub import REPOSITORY, Snapshot, writing_to_hub
from nbmem.runs import own_files
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.own_files import ADAPTER_CONFIG
from nbmem.runs.record import RunRecord
from nbmem.runs.remote import is_backup

if TYPE_CHECKING:
    from huggingface_hub import HfApi

README = "README.md"
CARD_BESIDE_README = "README.nbmem.md"
_RECEIPT = re.compile(r"\n<!-- Uploaded by nbmem: (\{.*\}) -->\n")
# Libraries look for these first. One that is left from another model would be loaded in place of the new weights.
_LOADED_FIRST = re.compile(rf"{re.escape(ADAPTER_CONFIG)}|.*\.safetensors\.index\.json")


def upload(run: RunRecord, to: str, public: bool, force: bool = False) -> str:
    """Send the run's model to the repository `to` in one commit, and return the repository's address.

    With `force`, files there that are not nbmem's are replaced or removed where the model needs that.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    if not REPOSITORY.fullmatch(to):
        raise InputError(f"{to} is no name of a repository. Give OWNER/NAME, such as my-name/whisper-sw.")
    folder = _folder_to_send(run)
    files = _files_to_send(run, folder)
    card_text = model_card(run, to, folder)

    with writing_to_hub(to, "Uploading") as api, tempfile.TemporaryDirectory() as scratch:
        if ADAPTER_CONFIG in files:
            files[ADAPTER_CONFIG] = _without_local_path(files[ADAPTER_CONFIG], Path(scratch))
        hashes = {name: sha256(file) for name, file in files.items()}
        card = _with_receipt(card_text, hashes)
        url = api.create_repo(to, private=not public, exist_ok=True)  # This changes nothing about one that exists.
        repository = _Repository(api, to, Path(scratch))
        repository.check_visibility(public)
        stale_names = repository.make_way(hashes, force)

        additions = [CommitOperationAdd(name, file) for name, file in files.items()]
        additions.append(CommitOperationAdd(repository.card_name(), card.encode()))
        deletions = [CommitOperationDelete(name) for name in stale_names]
        message = f"Add the weights of step {run.model_step}" if run.model_step else "Add the weights"
        # With `parent_commit`, the Hub refuses the commit if the repository has changed since it was looked at.
        api.create_commit(to, [*deletions, *additions], commit_message=message, parent_commit=repository.head.commit)
    return str(url)


def _folder_to_send(run: RunRecord) -> Path:
    """Return the run's model, or its adapter where the disk had no room for the model."""
    folder = run.model or run.result
    if not folder or not folder.is_dir():
        raise InputError(f"The run in {run.folder} has no model yet. Let it finish, or use `nbmem export` first.")
    return folder


def _files_to_send(run: RunRecord, folder: Path) -> dict[str, Path]:
    """Return the files in the export's manifest, by their names."""
    advice = f"Use `nbmem export {run.folder}`, and upload again."
    files = {name: folder / name for name in own_files.exported_names(folder) if name != README}
    if not files:
        raise InputError(f"{folder} has no {Export.NAME}, which says which of its files are the model's. {advice}")
    for file in files.values():
        if not file.is_file():
            raise InputError(f"{file} is missing from the model. {advice}")
    return files


def _without_local_path(adapter_config: Path, scratch: Path) -> Path:
    """Return the config, or a copy that names a local base by its last part. The whole path may name the user."""
    config = json.loads(adapter_config.read_bytes())
    base = Path(config.get("base_model_name_or_path") or "")
    if not base.is_absolute():
        return adapter_config
    copy = scratch / "adapter_config_to_send.json"
    copy.write_text(json.dumps(config | {"base_model_name_or_path": base.name}, indent=2), encoding="utf-8")
    return copy


def _with_receipt(card: str, hashes: dict[str, str]) -> str:
    receipt = {"card": _text_digest(card), "files": hashes}
    return f"{card}\n<!-- Uploaded by nbmem: {json.dumps(receipt)} -->\n"


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class _Repository:
    """What a repository holds before an upload, and which of that is nbmem's."""

    def __init__(self, api: "HfApi", name: str, scratch: Path) -> None:
        head = Snapshot.of(api, name)
        if not head:
            raise InputError(f"The Hub shows no {name}. Check that your token can read it.")
        self.head = head
        self._api = api
        self._name = name
        self._scratch = scratch
        if own_files.CLAIM in head.files and is_backup(RunFolder(self._download(own_files.CLAIM).parent)):
            raise InputError(f"{name} holds the backup of a run. Name another repository for the model.")

    def check_visibility(self, public: bool) -> None:
        """Raise if the repository is public and the user has not said that the model may be."""
        if not self.head.is_private and not public:
            raise InputError(
                f"{self._name} is public, so anyone could download the model. "
                "To publish it, use `public`. Otherwise name a private or a new repository."
            )
        if self.head.is_private and public:
            print(f"{self._name} is private, and stays so. Its settings on the Hub can change that.", file=sys.stderr)

    def card_name(self) -> str:
        """Return the name for the model card: README.md, unless that is the user's or they have edited it."""
        return CARD_BESIDE_README if self._is_users_card(README) else README

    def make_way(self, hashes: dict[str, str], force: bool) -> list[str]:
        """Return the files to remove when those in `hashes` are added. Raise if any of the user's is in the way."""
        own_names = self._own_names()
        in_the_way = []
        for name in sorted(self.head.files.keys() - own_names):
            if name in hashes:
                if self._digest(name) != hashes[name]:
                    in_the_way.append(name)
            elif _LOADED_FIRST.fullmatch(name):
                in_the_way.append(name)
        if self._is_users_card(CARD_BESIDE_README):
            in_the_way.append(CARD_BESIDE_README)
        if in_the_way and not force:
            raise InputError(
                f"{self._name} has files that nbmem did not upload, or that were changed since, and the model would "
                f"replace them: {', '.join(in_the_way)}. Name a new repository, or use `force` to replace them."
            )
        stale_names = own_names.union(in_the_way) - {*hashes, self.card_name()}
        if CARD_BESIDE_README in self.head.files and self.card_name() == README:
            stale_names.add(CARD_BESIDE_README)
        return sorted(stale_names)

    def _is_users_card(self, name: str) -> bool:
        """Return whether the repository has this card, and the user wrote or edited it."""
        text, receipt = self._read_card(name)
        return name in self.head.files and receipt.get("card") != _text_digest(text)

    def _own_names(self) -> set[str]:
        """Return the files that an earlier upload sent, and that are still as it sent them."""
        for card_name in (CARD_BESIDE_README, README):  # A card beside the README is the newer one.
            _, receipt = self._read_card(card_name)
            if isinstance(receipt.get("files"), dict):
                sent = receipt["files"]
                return {name for name in sent if name in self.head.files and self._digest(name) == sent[name]}
        # Without a receipt, the export's manifest still says which files were sent.
        if Export.NAME not in self.head.files:
            return set()
        listed = own_files.exported_names(self._download(Export.NAME).parent)
        return {name for name in listed if name in self.head.files and name != README}

    def _read_card(self, name: str) -> tuple[str, dict]:
        """Return a card's text without its receipt, and the receipt. Both are empty if there is none."""
        if name not in self.head.files:
            return "", {}
        text = self._download(name).read_bytes().decode(errors="replace")
        found = _RECEIPT.search(text)
        try:
            return _RECEIPT.sub("", text), json.loads(found[1]) if found else {}
        except ValueError:
            return text, {}

    def _digest(self, name: str) -> str:
        """Return a file's SHA-256. The Hub lists that of a large file, and a small one is downloaded."""
        return self.head.files[name] or sha256(self._download(name))

    def _download(self, name: str) -> Path:
        file = self._scratch / name
        if not file.exists():
            self._api.hf_hub_download(self._name, name, revision=self.head.commit, local_dir=self._scratch)
        return file
