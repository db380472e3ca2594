"""Where a model's files come from: a folder, one file, the Hub or, for configs, the catalog itself.

The problem: a base model can change under a run. A repository gets a new commit, a folder is trained into again, or
another machine has the fp32 files in its cache where this one had the fp16 ones.

The method: a source records which commit and which files it has used. That record is the pin, which `Source.pin`
returns. A source that is given a pin asks the Hub for exactly those files, and checks each local file's digest.

Invariants:
- A source resolves one commit for each repository, and passes it to every lookup and download.
- A local file is checked only when it is asked for, or by `check_files`. So a run that no longer needs its base's
  weights can resume without them.
- `local` never uses the network, and nor does `config` for a model of the catalog.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from nbmem.errors import InputError
from nbmem.models import downloads, earlier_runs
from nbmem.models.downloads import WEIGHT_SUFFIXES
from nbmem.models.file_digests import digest_of, digest_of_download
from nbmem.runs.base_pin import ABSENT, WHOLE_FILE, BasePin
from nbmem.runs.folder import Export

SHARD_INDEX = ".index.json"


@dataclass(frozen=True)
class ModelSpec:
    """A model of the catalog."""

    name: str
    hub_id: str | None  # None where no weights were released on the Hub.
    parameters: int
    download_bytes: int
    licence: str
    configs: Mapping[str, Any]  # The config files that building it needs, parsed, by their path in the repository.
    lr: float | None = None  # Where the family's default does not suit this size.


class Usage:
    """The commits and files that a source has used so far, and the pin that they must match. Its copies share this."""

    def __init__(self, pin: BasePin | None = None) -> None:
        self.pin = pin or BasePin()
        self.commits = dict(self.pin.commits)
        self.hub_files = dict(self.pin.hub_files)
        self.local_paths: dict[str, Path] = {}  # Each local file that was looked for, by its name in the pin.


@dataclass(frozen=True)
class Source:
    """The files of one model. Where it has both a `folder` and a `hub_id`, the folder is looked in first."""

    name: str
    hub_id: str | None = None
    folder: Path | None = None
    entry: ModelSpec | None = None
    random_weights: bool = False
    file: Path | None = None  # Set if the model is a single-file checkpoint.
    downloads: Path | None = None  # Where new downloads go, in place of the user's Hub cache.
    revision: str | None = None  # The branch, tag or commit of NAME@REVISION.
    usage: Usage = field(default_factory=Usage, compare=False, repr=False)

    # Finding files.

    def local(self, file: str) -> Path | None:
        """Return the file's path if it is on this machine already."""
        if self.folder:
            path = self.folder / file
            self._check_local(file, path)
            self.usage.local_paths[file] = path
            return path if path.is_file() else None
        if not self.hub_id or not self.commit:
            return None
        path = downloads.repository_cache(self.hub_id) / "snapshots" / self.commit / file
        return path if path.is_file() else None

    def fetch(self, file: str) -> Path | None:
        """Return the file's path, after downloading it if need be. Return None if the model has no such file.

        A catalog model with `random_weights` downloads nothing.
        """
        path = self.local(file)
        if path or not self.hub_id or (self.random_weights and self.entry):
            return path
        if self.commit:
            cache = downloads.repository_cache(self.hub_id, self.downloads)
            if (cache / "snapshots" / self.commit / file).is_file():
                return cache / "snapshots" / self.commit / file
            if (cache / ".no_exist" / self.commit / file).is_file():  # The cache's note of an earlier 404.
                return None
        revision = self.commit or self.revision or downloads.DEFAULT_BRANCH
        found = downloads.download(self.hub_id, revision, file, self.downloads)
        if found.commit:
            self.usage.commits.setdefault(self.hub_id, found.commit)
        return Path(found.path) if found.path else None

    def config(self, file: str) -> dict[str, Any]:
        """Return a parsed JSON or YAML file, or {} if the model has none. The catalog's own need no network."""
        if self.entry and file in self.entry.configs and not self.local(file):
            return dict(self.entry.configs[file])
        path = self.fetch(file)
        if not path:
            return {}
        parse = yaml.safe_load if path.suffix == ".yaml" else json.loads
        try:
            return dict(parse(path.read_bytes()))
        except (ValueError, TypeError, RecursionError, yaml.YAMLError):
            raise InputError(f"{path} is damaged. Restore it, or delete it if it was downloaded.") from None

    def weight_files(self, *candidates: str) -> list[Path]:
        """Return the path of one of these candidate files, or the paths of its shards. Download them if need be.

        The candidate that the pin names is chosen, or else the first that the model has. Until there is a pin, a
        candidate that is on this machine is preferred to one that would have to be downloaded.
        """
        pin = self.usage.pin
        pinned = {*pin.hub_files, *(name for name, digest in pin.local_files.items() if digest != ABSENT)}
        chosen = [file for file in candidates if {file, file + SHARD_INDEX} & pinned]
        if not chosen and not pin.name:
            chosen = [file for file in candidates if self.local(file) or self.local(file + SHARD_INDEX)]
        for file in chosen or candidates:
            paths = self._whole_or_shards(file)
            if paths:
                return paths
        raise InputError(
            f"{self.name} has no weights: {(chosen or candidates)[0]} is missing. "
            "Add them, or set `random_weights` to do without."
        )

    def local_weight_files(self, *candidates: str) -> list[Path]:
        """Return what `weight_files` would, if that is all on this machine already, and otherwise []."""
        for file in candidates:
            names = [file]
            if not self.local(file) and self.local(file + SHARD_INDEX):
                names = self._shard_names(file)
            paths = [path for path in map(self.local, names) if path]
            if len(paths) == len(names):
                return paths
        return []

    def secondary(self, hub_id: str) -> "Source":
        """Return the source of another repository that this model needs, such as a vocoder's.

        Its commit joins this model's pin once a file of it has been fetched.
        """
        usage = Usage()
        usage.commits = self.usage.commits
        return Source(hub_id, hub_id, usage=usage)

    def is_download(self, path: Path) -> bool:
        """Return whether a file of this model lies in a Hub cache, as opposed to a place of the user's own."""
        if not self.hub_id:
            return False
        return any(path.is_relative_to(downloads.repository_cache(self.hub_id, one)) for one in (None, self.downloads))

    def itemsize(self) -> int:
        """Return the bytes per parameter of the released weights."""
        if self.random_weights:
            return 4
        if self.entry:  # A download that is too small for fp32 weights has 16-bit ones.
            return 2 if self.entry.download_bytes < 3.5 * self.entry.parameters else 4
        config = self.config("config.json") if self.local("config.json") else {}
        return 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4

    def _whole_or_shards(self, file: str) -> list[Path]:
        """Return the file, or the shards that its index lists, or [] if the model has neither."""
        index = file + SHARD_INDEX
        is_known_as_shards = not self.local(file) and self.local(index)
        if not is_known_as_shards:
            path = self._fetch_weights(file)
            if path:
                return [path]
        if not self._fetch_weights(index):
            return []
        return [self.weight_files(shard)[0] for shard in self._shard_names(file)]

    def _shard_names(self, file: str) -> list[str]:
        shards = set(self.config(file + SHARD_INDEX)["weight_map"].values())
        return [str(Path(file).with_name(shard)) for shard in sorted(shards)]

    def _fetch_weights(self, file: str) -> Path | None:
        path = self.fetch(file)
        if path and self.is_download(path) and not self.usage.hub_files.get(file):
            self.usage.hub_files[file] = digest_of_download(path)
        return path

    # Pinning the model.

    @property
    def commit(self) -> str | None:
        """The commit that all the repository's files come from. None while only the Hub could tell."""
        if not self.hub_id:
            return None
        if self.hub_id not in self.usage.commits:
            revision = self.revision or downloads.DEFAULT_BRANCH
            is_commit = downloads.COMMIT.fullmatch(revision)
            commit = revision if is_commit else downloads.cached_commit(self.hub_id, revision)
            if commit:
                self.usage.commits[self.hub_id] = commit
        return self.usage.commits.get(self.hub_id)

    def pin(self, weight_files: Sequence[Path] = ()) -> BasePin:
        """Return a pin of the commits and files used so far. From here on, this source enforces it.

        `weight_files` are further files of the model's folder, which will be read later.
        """
        usage = self.usage
        paths = dict(usage.local_paths)
        if self.file:
            paths[WHOLE_FILE] = self.file
        for path in weight_files:
            if self.folder and path != self.file and path.is_relative_to(self.folder):
                paths[path.relative_to(self.folder).as_posix()] = path
        local_files = dict(usage.pin.local_files)
        for name in paths.keys() - local_files.keys():
            local_files[name] = digest_of(paths[name]) if paths[name].is_file() else ABSENT
        if not usage.pin.name:
            usage.hub_files = self._cached_weight_files() | usage.hub_files
            usage.pin = self._first_pin()
        usage.pin = replace(
            usage.pin, commits=dict(usage.commits), hub_files=dict(usage.hub_files), local_files=local_files
        )
        return usage.pin

    def check_identity(self) -> None:
        """Raise if this is plainly another model than the pinned one: another repository, or another revision."""
        pin = self.usage.pin
        if not pin.name:
            return
        is_other_revision = self.revision not in (None, pin.revision or downloads.DEFAULT_BRANCH, pin.commit)
        is_other_repository = self.hub_id and self.hub_id.lower() != (pin.hub_id or "").lower()
        is_other_kind = bool(self.file) != (WHOLE_FILE in pin.local_files)
        if is_other_revision or is_other_repository or is_other_kind:
            raise self._other_base_error("")
        if pin.hub_id and not self.hub_id:
            self._check_copy_of_repository()

    def check_files(self) -> None:
        """Raise if a local file of the pin, weights included, is gone or has changed."""
        folder = self.folder or (self.file and self.file.parent)
        for name, digest in self.usage.pin.local_files.items():
            if self.file and name == WHOLE_FILE:
                self._check_local(name, self.file)
            elif folder and digest != ABSENT:
                self._check_local(name, folder / name)

    def _check_local(self, name: str, path: Path) -> None:
        pinned = self.usage.pin.local_files.get(name)
        if pinned is None:
            return
        digest = digest_of(path) if path.is_file() else ABSENT
        if digest == pinned:
            return
        if digest == ABSENT:
            raise self._other_base_error(f": {path} is missing")
        if pinned == ABSENT:
            raise self._other_base_error(f": {path} has been added")
        raise self._other_base_error(f": {path} has other content")

    def _check_copy_of_repository(self) -> None:
        """Raise unless this folder's weight files are known to be those of the pinned commit."""
        digests = {self.folder / name: digest for name, digest in self.usage.pin.hub_files.items() if self.folder}
        paths = [path for path in digests if path.is_file()]
        if not paths or any(digest_of(path) != digests[path] for path in paths):
            raise self._other_base_error("")

    def _other_base_error(self, difference: str) -> InputError:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        return InputError(
            f"{name} is not the base that this run began from, which was {self.usage.pin.title}{difference}. "
            "Restore that base, or set `model` to a copy of it. To train on another base, choose a new folder.",
            setting="model",
        )

    def _cached_weight_files(self) -> dict[str, str]:
        """Return the digests of the commit's weight files that are on this machine, and so would be chosen first."""
        if not self.hub_id or not self.commit or self.random_weights:
            return {}
        snapshot = downloads.repository_cache(self.hub_id) / "snapshots" / self.commit
        files = [file for file in snapshot.rglob("*") if file.name.endswith((*WEIGHT_SUFFIXES, SHARD_INDEX))]
        return {file.relative_to(snapshot).as_posix(): digest_of_download(file) for file in files if file.is_file()}

    def _first_pin(self) -> BasePin:
        """Return a pin that names the model, and those that it descends from."""
        path = self.file or self.folder
        pin = BasePin(
            name=earlier_runs.name_of(path) if path else self.name, hub_id=self.hub_id, revision=self.revision
        )
        if self.random_weights:
            return pin
        if self.entry:
            return replace(pin, root=self.entry.hub_id, licence=self.entry.licence)
        export = self.folder
        if self.hub_id:
            with contextlib.suppress(InputError):  # Without a connection, only the model's ancestry stays unknown.
                record = self.fetch(Export.NAME)
                export = record.parent if record else None
        parent = BasePin.of_export(export) if export else BasePin()
        ancestors = [parent.title, *parent.ancestors] if parent.name else []
        return replace(pin, root=parent.root or self.hub_id, licence=parent.licence, ancestors=ancestors)
