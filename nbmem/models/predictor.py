"""How a family runs its trained model over many inputs, for `nbmem predict`. A sampler makes one, in `predictor`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nbmem.data.clips import Clip
from nbmem.data.inputs import Input
from nbmem.data.pauses import cut_at_pauses
from nbmem.data.suffixes import AUDIO, VIDEOS
from nbmem.models.model import LoadedModel
from nbmem.runs.folder import Sample

WHISPER_WINDOW_S = 30.0
PIECE_S = 15.0  # Of a long recording. Subtitles are timed by these pieces, and models are mostly tuned on short clips.


class Prediction(NamedTuple):
    """The model's output for one request."""

    text: str = ""
    file: str | None = None  # An image, a sound or a video, where that is the output.
    is_cut_off: bool = False


class _Sampler(Protocol):
    def requests(self, asked: Sequence[str], validation: Sequence[Any]) -> list[Any]: ...

    def sample(self, trainer: LoadedModel, requests: Sequence[Any], stem: Path) -> list[Sample]: ...


class Predictor:
    """Makes one sample for each input. `examples` are some of the run's own, or none if its data is gone."""

    requests_at_once = 1  # How many `predict` is given. It batches them by `trainer.batch_size`.
    writes_files = True
    file_suffixes: tuple[str, ...] = ()  # Of the files that it takes, where its family's `tried_on_files` lacks any.
    edits = False  # Its inputs are then pictures, each with an instruction.
    hears_speech = False  # Its requests are then clips, which can be written as subtitles.

    def __init__(self, sampler: _Sampler, examples: Sequence[Any] = ()) -> None:
        self._sampler = sampler
        self._examples = examples

    def requests(self, one: Input) -> list[Any]:
        """Return the requests for an input, whose outputs together are its prediction. Raise if it is unusable."""
        asked = one.turns[-1].text if one.turns else one.file or one.prompt
        return self._sampler.requests([asked], self._examples)[:1]

    def predict(self, trainer: LoadedModel, requests: Sequence[Any], stem: Path) -> list[Prediction]:
        """Run the model on each request. The name of every file that is written begins with `stem`."""
        return [Prediction(sample.text, sample.file) for sample in self._sampler.sample(trainer, requests, stem)]


class SpeechPredictor(Predictor):
    """Transcribes a recording of up to `window_s` whole, and a longer one in pieces."""

    requests_at_once = 16
    writes_files = False
    file_suffixes = (*AUDIO, *VIDEOS)
    hears_speech = True

    def __init__(self, sampler: _Sampler, window_s: float = WHISPER_WINDOW_S) -> None:
        super().__init__(sampler)
        self._window_s = window_s

    def requests(self, one: Input) -> list[Clip]:
        clip = one.clip()
        if clip.duration_s <= self._window_s:
            return [clip]
        return cut_at_pauses(clip, min(PIECE_S, self._window_s))
