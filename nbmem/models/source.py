"""Where a model's files come from: a folder, the hub, or for configs the catalog itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import disk_problem
from nbmem.hub import call_in_subprocess

WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".ckpt"


@dataclass(frozen=True)
class ModelSpec:
    name: str
    hub_id: str | None  # None where no weights were released on the hub.
    parameters: int
    download_bytes: int
    licence: str
    configs: Mapping[str, Any]  # The config files that building it needs, parsed, by their path in the repository.
    lr: float | None = None  # Where the family's default does not suit this size.


@dataclass(frozen=True)
class Source:
    name: str
    hub_id: str | None = None
    folder: Path | None = None
    entry: ModelSpec | None = None
    random_weights: bool = False
    file: Path | None = None  # Where the model is one weight file, as people pass them around.
    downloads: Path | None = None  # Where new downloads go, in place of the user's hub cache.

    def local(self, file: str) -> Path | None:
        """The file, if it is on this machine already."""
        if self.folder:
            return self.folder / file if (self.folder / file).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.hub_id, file) if self.hub_id else None
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, file: str) -> Path | None:
        """The file, downloaded if need be; None if the model has no such file. A rehearsal stays offline."""
        if (path := self.local(file)) or not self.hub_id or (self.random_weights and self.entry):
            return path
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        cached = try_to_load_from_cache(self.hub_id, file, cache_dir=self.downloads)
        if cached is _CACHED_NO_EXIST:
            return None
        download = _download_apart if file.endswith(WEIGHT_SUFFIXES) else _download
        found = cached or download(self.hub_id, file, str(self.downloads or ""))
        return Path(found) if found else None

    def config(self, file: str) -> dict[str, Any]:
        """A parsed JSON or YAML file, or {} if the model has none. The catalog's own need no network."""
        if self.entry and file in self.entry.configs and not self.local(file):
            return dict(self.entry.configs[file])
        if not (path := self.fetch(file)):
            return {}
        try:
            return dict((yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_bytes()))
        except (ValueError, TypeError, RecursionError, yaml.YAMLError):
            raise InputError(f"{path} is damaged. Restore it, or delete it if it was downloaded.") from None

    def itemsize(self) -> int:
        """Of the weights as they come. A download that is too small for fp32 ones has 16-bit ones."""
        if self.random_weights:
            return 4
        if self.entry:
            return 2 if self.entry.download_bytes < 3.5 * self.entry.parameters else 4
        config = self.config("config.json") if self.local("config.json") else {}
        return 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4

    def weight_files(self, *candidates: str) -> list[Path]:
        """Downloads the first of these weight files that the model has, whole or in shards."""
        for get in (self.local, self.fetch):
            for file in candidates:
                if path := get(file):
                    return [path]
                if get(index := f"{file}.index.json"):
                    shards = sorted(set(self.config(index)["weight_map"].values()))
                    return [self.weight_files(str(Path(file).with_name(shard)))[0] for shard in shards]
        raise InputError(
            f"{self.name} has no weights: {candidates[0]} is missing. Add them, or set random_weights to do without."
        )


def _download(hub_id: str, file: str, cache: str, token: str | None = None) -> str | None:
    """The file's path, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(hub_id, file, cache_dir=cache or None, token=token)
    except Exception as raised:  # Also whatever its HTTP library and Xet raise, which changes between releases.
        # It wraps most refusals, 403 and 429 among them, in an error that blames the connection.
        is_wrapped = isinstance(raised, errors.LocalEntryNotFoundError)
        error = (raised.__cause__ or raised) if is_wrapped else raised
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    if status == 404 and not is_unknown:
        return None
    if status in (401, 403, 404) and not token and (secret := places.secret_token()):
        return _download(hub_id, file, cache, secret)  # Asked only now, because Colab may put a question to the user.
    raise InputError(_explain_refusal(hub_id, file, error, status, is_unknown))


def _explain_refusal(hub_id: str, file: str, error: BaseException, status: int | None, is_unknown: bool) -> str:
    from huggingface_hub.errors import GatedRepoError

    log_in = f"make a read token at https://huggingface.co/settings/tokens, and {places.HOW_TO_LOG_IN}"
    if isinstance(error, GatedRepoError):
        return f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, {log_in}."
    if is_unknown:
        return (
            f"{hub_id} is no folder here, and the Hub shows no such model. Check the name. If it is private, {log_in}."
        )
    if status:
        said = getattr(error, "server_message", None)
        cause = f"the Hub answered {status}" + (f", “{' '.join(said.split())}”" if said else "")
        cure = {
            401: f"Your token is not valid: {log_in}.",
            403: "Check your token's permissions: a fine-grained one needs the one to read public gated repositories.",
            429: f"Wait a few minutes. Its limits are higher with a token: {log_in}.",
        }.get(status, "Try again later.")
    else:
        cause = type(error).__name__
        cure = disk_problem(error) or "Check the connection (on Kaggle: Settings > Internet), or name a folder."
    return f"{file} of {hub_id} could not be downloaded: {cause}. {cure}"


def _download_apart(hub_id: str, file: str, cache: str) -> str | None:
    return call_in_subprocess(f"download of {file}", _download, hub_id, file, cache)
