"""What the families that turn speech into text share."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.audio import audio_example
from nbmem.data.examples import Example
from nbmem.models.error_rates import error_rates
from nbmem.models.family import Bench, Family, Tensors
from nbmem.runs.samples import Sample

USUAL_SAMPLES = 4


class Recogniser(Family):
    @abstractmethod
    def predict(self, bench: Bench, batch: Tensors) -> list[str]:
        """A transcript for each example of a batch."""

    def scores(self, answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        return error_rates([example.text for example in examples], answers)

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        if asked:
            return [audio_example(file) for file in asked]
        return list(validation[:: max(1, len(validation) // USUAL_SAMPLES)][:USUAL_SAMPLES])

    def sample(self, bench: Bench, requests: Sequence[Example], stem: Path) -> list[Sample]:
        return [Sample(request.file, self.predict(bench, bench.batch([request]))[0]) for request in requests]
