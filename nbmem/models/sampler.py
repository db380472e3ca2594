"""The third part of a family: trying the model, to give the user something to read, see or hear."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.predictor import Predictor
from nbmem.runs.folder import Sample


class Sampler:
    """Makes samples during and after a run. This base class makes no samples."""

    # About how many forward passes one sample takes, so that the run can tell its cost beforehand.
    passes_per_sample: int = 1

    @property
    def chats(self) -> bool:
        """Whether `requests` takes a conversation so far, as JSON. Known once the task is set up."""
        return False

    @property
    def reads_pictures(self) -> bool:
        """Whether a prompt may come with a picture. Known once the task is set up."""
        return False

    def requests(self, asked: Sequence[str], validation: Sequence[Any]) -> list[Any]:
        """Turn the user's files or prompts into examples to sample from. If there are none, choose a few."""
        return []

    def sample(self, trainer: LoadedModel, requests: Sequence[Any], stem: Path) -> list[Sample]:
        """Run the model on each request. The name of every file that is written begins with `stem`."""
        return []

    def predictor(self, examples: Sequence[Any]) -> Predictor:
        """Return what runs the model over many inputs. `examples` are some of the run's own, if its data is there."""
        return Predictor(self, examples)

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Run the iteration of `sample` or of `Task.predict` that needs most memory, for the forecast.

        `batch` is the largest batch of the data, already encoded. Its tensors hold no values.
        """
