"""Single files from the Hub, and what to tell the user when it refuses one."""

import re
from pathlib import Path
from typing import NamedTuple

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import disk_problem
from nbmem.hub import call_in_subprocess

WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".ckpt"
COMMIT = re.compile(r"[0-9a-f]{40}")
DEFAULT_BRANCH = "main"
ANSWER_TIMEOUT_S = 10


class Download(NamedTuple):
    path: str | None  # None if the repository has no such file.
    commit: str | None  # The commit that the revision stood for. A mirror may not state it for a missing file.


def download(hub_id: str, revision: str, file: str, cache: Path | None) -> Download:
    """Download one file into `cache`, or else into the user's Hub cache.

    Weights are downloaded in a subprocess, so that the transfer's buffers do not count as the run's host RAM.
    """
    arguments = hub_id, revision, file, str(cache or "")
    if file.endswith(WEIGHT_SUFFIXES):
        return Download(*call_in_subprocess(f"download of {file}", _download_here, *arguments))
    return _download_here(*arguments)


def cached_commit(hub_id: str, revision: str) -> str | None:
    """Return the commit that a branch or a tag points to in the local Hub cache, which may be out of date."""
    try:
        return (repository_cache(hub_id) / "refs" / revision).read_text().strip() or None
    except OSError:
        return None


def current_commit(hub_id: str, revision: str) -> str | None:
    """Ask the Hub which commit a branch or a tag stands for. Return None if it cannot be reached, or refuses.

    Unlike a download, this does not move the branch's ref in the local Hub cache, which other programs rely on.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(hub_id, "config.json", revision=revision)
        return get_hf_file_metadata(url, timeout=ANSWER_TIMEOUT_S).commit_hash
    except errors.HfHubHTTPError as error:
        is_only_the_file_missing = isinstance(error, errors.EntryNotFoundError)
        return (
            error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT) if is_only_the_file_missing else None
        )
    except Exception:  # Whatever its HTTP library raises without a connection, which changes between releases.
        return None


def repository_cache(hub_id: str, cache: Path | None = None) -> Path:
    """Return the folder in which `cache`, or else the user's Hub cache, keeps a repository."""
    from huggingface_hub import constants

    return Path(cache or constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")


def _download_here(hub_id: str, revision: str, file: str, cache: str, token: str | None = None) -> Download:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        path = hf_hub_download(hub_id, file, revision=revision, cache_dir=cache or None, token=token)
        snapshot = Path(path).parents[len(Path(file).parts) - 1]  # A snapshot's folder is named by its commit.
        return Download(path, snapshot.name)
    except errors.LocalEntryNotFoundError as wrapper:
        # Most refusals, 403 and 429 among them, come wrapped in this error, which blames the connection.
        error = wrapper.__cause__ or wrapper
    except Exception as raised:  # Also whatever its HTTP library and Xet raise, which changes between releases.
        error = raised

    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 404 and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return Download(None, error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT))
        if status in (401, 403, 404) and not token:
            secret = places.secret_token()  # Asked for only now, because Colab may prompt the user for access.
            if secret:
                return _download_here(hub_id, revision, file, cache, secret)
    raise InputError(_explain_refusal(hub_id, revision, file, error), setting="model")


def _explain_refusal(hub_id: str, revision: str, file: str, error: BaseException) -> str:
    """Return the cause of a failed download, in the Hub's words where it gave any, and the fix."""
    from huggingface_hub import errors

    log_in = f"make a read token at https://huggingface.co/settings/tokens, and {places.HOW_TO_LOG_IN}"
    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{hub_id} is no folder here, and the Hub shows no such model. Check the name. If it is private, {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{hub_id} has no revision {revision} on the Hub. Check it against "
            f"https://huggingface.co/{hub_id}/commits, or set `model` to a folder with a copy of that revision."
        )

    failure = f"{file} of {hub_id} could not be downloaded"
    if not isinstance(error, errors.HfHubHTTPError):
        fix = disk_problem(error) or "Check the connection (on Kaggle: Settings > Internet), or name a folder."
        return f"{failure}: {type(error).__name__}. {fix}"

    status = error.response.status_code
    answer = str(status)
    if error.server_message:
        answer += f", “{' '.join(error.server_message.split())}”"
    fixes = {
        401: f"Your token is not valid: {log_in}.",
        403: "Check your token's permissions: a fine-grained one needs the one to read public gated repositories.",
        429: f"Wait a few minutes. Its limits are higher with a token: {log_in}.",
    }
    return f"{failure}: the Hub answered {answer}. {fixes.get(status, 'Try again later.')}"
