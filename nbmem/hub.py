"""Talking to the Hugging Face Hub: large transfers in a process of their own, and clear errors for refused writes."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from nbmem import places, questions
from nbmem.errors import InputError, RunError
from nbmem.files import NoRoom, disk_problem

if TYPE_CHECKING:
    from huggingface_hub import HfApi

T = TypeVar("T")
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # OWNER/NAME.
# A full quota has no status of its own. It comes as 403 or 400, with such words as "storage limit reached".
_FULL_QUOTA = re.compile(r"storage (limit|quota|space)|quota (is )?(exceeded|reached)|exceed\w* .*quota", re.IGNORECASE)


def call_in_subprocess(what: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call a module's function in a new process, and return its answer. The arguments and the answer travel as JSON.

    The Hub's transfer library, Xet, takes gigabytes for buffers, which would count as the run's peak of host RAM.
    `what` names the transfer in the error that is raised if the process is killed.
    """
    try:
        return questions.call_once(function, *arguments)
    except questions.Died:
        raise RunError(f"The {what} was killed, perhaps for want of RAM. HF_HUB_DISABLE_XET=1 needs less.") from None


@contextlib.contextmanager
def writing_to_hub(repository: str, doing: str) -> Iterator["HfApi"]:
    """Yield a client with the user's token, and turn whatever it raises into an error that names the cause.

    `doing` is the subject of that error's sentence, such as "Uploading". A full quota raises `NoRoom`.
    """
    from huggingface_hub import HfApi

    token = places.hub_token()
    if not token:
        raise InputError(
            f"{doing} needs a token with write access, from https://huggingface.co/settings/tokens: "
            f"{places.HOW_TO_LOG_IN}."
        )
    try:
        yield HfApi(token=token)
    except (InputError, RunError):
        raise
    except Exception as error:  # Also whatever its HTTP library and Xet raise, which changes between releases.
        raise _explain(error, repository, doing) from None


def _explain(error: BaseException, repository: str, doing: str) -> InputError | RunError:
    from huggingface_hub.errors import HfHubHTTPError

    # The client wraps a refused upload in errors of its own, so the server's answer may be among the causes.
    cause: BaseException | None = error
    while cause and not isinstance(cause, HfHubHTTPError):
        cause = cause.__cause__
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        message = cause.server_message or ""
    else:
        status = None
        message = str(error)
    message = " ".join(message.split()).rstrip(".")

    if status != 429 and _FULL_QUOTA.search(message) and not disk_problem(error):
        return NoRoom(
            f"There is no room in {repository}. The Hub says: “{message}”. All of an account's repositories share its "
            "storage, so delete large files from one of them, or use another account."
        )
    if status is None:
        advice = disk_problem(error) or "Check the connection, and try again."
        return RunError(f"{doing} failed ({type(error).__name__}). {advice}")
    quoted = f" (“{message}”)" if message else ""
    if status in (401, 403):
        return InputError(f"The Hub does not let your token write to {repository}{quoted}. Check the owner and token.")
    return RunError(f"The Hub answered with status {status}{quoted}. Try again later.")


@dataclass(frozen=True)
class Snapshot:
    """A repository's files at one commit."""

    commit: str | None
    is_private: bool
    # Each file's name, with its SHA-256 if it is stored as a large file (LFS).
    files: dict[str, str | None]

    @classmethod
    def of(cls, api: "HfApi", repository: str, revision: str | None = None) -> "Snapshot | None":
        """List a repository, by default at the head of its main branch. Return None if there is no such repository."""
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            info = api.model_info(repository, revision=revision, files_metadata=True)
        except RepositoryNotFoundError:
            return None
        # The Hub puts .gitattributes into every repository.
        siblings = [sibling for sibling in info.siblings or () if sibling.rfilename != ".gitattributes"]
        files = {sibling.rfilename: sibling.lfs.sha256 if sibling.lfs else None for sibling in siblings}
        return cls(info.sha, bool(info.private), files)
