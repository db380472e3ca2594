"""WeNet's recognisers, as the rest of nbmem sees them."""

import collections
import itertools
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.data.audio import load_audio
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.recognition import Recogniser
from nbmem.models.source import Source
from nbmem.models.wenet.config import SAMPLE_RATE, read_config
from nbmem.models.wenet.features import HOP_SAMPLES, Statistics, augment, fbank, frame_count
from nbmem.models.wenet.folder import read_splitter, read_units, require, write_folder
from nbmem.models.wenet.layers import MAX_POSITIONS, FeedForward, subsampled
from nbmem.models.wenet.model import Model
from nbmem.models.wenet.spec import MAX_SECONDS, RELEASED_UNIT_COUNT
from nbmem.models.wenet.units import SPECIAL, Units

STATISTICS_CLIPS = 200
LARGEST_CHUNK = 25  # Encoded frames: one second.
CONTROL_TOKEN = re.compile(r"<(blank|sos/eos|sos|eos|\|[^|<>]*\|)>", re.IGNORECASE)  # WeNet's own, or Whisper's.
DEFAULT_UNITS_PER_S = 20  # Fast English, spelt out. For forecasts without data.


class Wenet(Recogniser):
    units: Units  # Known after `fetch`.

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        self.train_yaml = source.config("train.yaml")
        config = read_config(self.train_yaml)
        if options["ctc_weight"] != "auto":
            config = replace(config, loss=replace(config.loss, ctc_weight=options["ctc_weight"]))
        if source.random_weights:
            config = replace(config, cmvn=True, sos=SPECIAL.index("<sos/eos>"), eos=SPECIAL.index("<sos/eos>"))
        self.config, self.unit_count = config, config.unit_count or RELEASED_UNIT_COUNT
        self.statistics: Statistics | None = None
        unused = {
            "ctc.*": config.loss.ctc_weight == 0,
            "decoder.*": config.loss.ctc_weight == 1,
            "decoder.left_decoder.*": config.loss.reverse_weight == 1,
            "decoder.right_decoder.*": config.bidirectional and config.loss.reverse_weight == 0,
        }
        self.never_trained = tuple(pattern for pattern, is_unused in unused.items() if is_unused)

    # The model.

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="model",
            build=lambda: Model(self.config, self.unit_count, self.statistics),
            weight_files=lambda: [require(self.source, "final.pt")],
        )

    def blocks(self, model: Any) -> list[nn.Module]:
        decoders = [decoder for decoder, _, _ in model.decoders_in_loss()]
        return [*model.encoder.encoders, *(block for decoder in decoders for block in decoder.decoders)]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        inner = [module for block in self.blocks(model) for module in block.children()]
        return [model.encoder.embed, *(module for module in inner if isinstance(module, FeedForward))]

    def asks_for_checkpointing(self) -> bool:
        return self.config.encoder.gradient_checkpointing or self.config.decoder.gradient_checkpointing

    # The data.

    def setup(self, examples: Sequence[Example]) -> None:
        if self.source.random_weights:
            splitter = read_splitter(self.source, self.config)
            self.from_data = self.from_data or {
                "units": Units.gather((example.text for example in examples), splitter).symbols,
                "global_cmvn": asdict(self._measure(examples)),
            }
            self.units = Units(self.from_data["units"], splitter)
            self.statistics = Statistics(**self.from_data["global_cmvn"])
        else:
            self.units = read_units(self.source, self.config)
            if examples and not any(self.units.covers_any(example.text) for example in examples):
                raise InputError(
                    f"The units of {self.source.name} can spell nothing in these transcripts. "
                    "Start from a model of their language, or set random_weights to take the units from the data."
                )
            if self.config.cmvn:
                bins = self.config.features.num_mel_bins
                self.statistics = Statistics.read(require(self.source, "global_cmvn"), bins)
        self.unit_count, self._training = len(self.units.symbols), examples

    def _measure(self, examples: Sequence[Example]) -> Statistics:
        generator, spread = torch.Generator().manual_seed(0), examples[:: math.ceil(len(examples) / STATISTICS_CLIPS)]
        return Statistics.measure(self._features(example, 1.0, generator) for example in spread)

    def preprocess(self, listing: Listing) -> Listing:
        kept = Listing([], list(listing.skipped), listing.notices)
        for example in listing.examples:
            if control := CONTROL_TOKEN.search(example.text):
                kept.skipped.append(Skipped(example.file, f"has the control token {control[0]} in its text: remove it"))
            elif len(self.units.encode(example.text)) > min(100 * example.duration_s, MAX_POSITIONS - 1):
                kept.skipped.append(Skipped(example.file, "has a transcript far too long for its sound"))
            else:
                kept.examples.append(example)
        return kept

    def _sample_count(self, samples: int) -> int:
        """Short clips are lengthened with silence, because BatchNorm needs two encoded frames."""
        while subsampled(frame_count(samples), self.config.encoder.input_layer) < 2:
            samples += HOP_SAMPLES
        return samples

    def _features(self, example: Example, speed: float, generator: torch.Generator) -> Tensor:
        """Always dithered: without that noise, silence and the empty band of 8 kHz sound look like nothing trained."""
        wave = torch.tensor(load_audio(example, round(SAMPLE_RATE / speed)))
        wave = functional.pad(wave, [0, self._sample_count(len(wave)) - len(wave)])
        return fbank(wave, self.config.features, generator)

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        if example.duration_s > MAX_SECONDS:
            raise InputError(f"{example.file} is longer than {MAX_SECONDS} s, the most that WeNet takes. Cut it up.")
        rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
        features = self._features(example, rng.choice(self.config.features.speeds) if training else 1.0, generator)
        features = augment(features, self.config.features, rng) if training else features
        return _inputs(features, self.units.encode(example.text))

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        seconds = max((example.duration_s for example in examples), default=self.options["max_seconds"])
        encode = self.units.encode if hasattr(self, "units") else list
        count = max((len(encode(example.text)) for example in examples), default=int(seconds * DEFAULT_UNITS_PER_S))
        samples = self._sample_count(math.ceil(seconds * round(SAMPLE_RATE / min(self.config.features.speeds))))
        features = torch.zeros(frame_count(samples), self.config.features.num_mel_bins)
        return _inputs(features, [1] * min(count, MAX_POSITIONS - 1))

    # Training and its results.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        encoded, real = model.encoder(batch["features"], batch["frames"], self._chunk(rng if model.training else None))
        total = model.loss(encoded, real, batch["labels"], batch["label_count"])
        return total, total.new_full((), len(encoded))

    def _chunk(self, rng: random.Random | None = None) -> int:
        """WeNet's draw depends on the padded length. This one does not, so that micro-batches agree."""
        if not self.config.encoder.use_dynamic_chunk:
            return self.config.encoder.static_chunk_size
        if rng is None:
            return 0
        # Full context is one huge chunk, so that every step needs the memory that was forecast.
        return MAX_POSITIONS if rng.random() < 0.5 else rng.randint(1, LARGEST_CHUNK)

    def notices(self, trainer: LoadedModel, examples: Sequence[Example]) -> list[str]:
        remarks, examples = [], list(dict.fromkeys([*self._training, *examples]))
        if unknown := collections.Counter(unit for example in examples for unit in self.units.unknown(example.text)):
            remarks.append(
                f"The model has no unit for {len(unknown)} symbols in the transcripts, and cannot learn to write them. "
                f"The commonest: {' '.join(unit for unit, _ in unknown.most_common(20))}"
            )
        if self.config.loss.ctc_weight and (short := sum(map(self._too_short_for_ctc, examples))):
            remarks.append(
                f"{short} of {len(examples)} clips have more units than encoded frames, and teach CTC nothing."
            )
        if self.config.loss.ctc_weight in (0, 1):  # WeNet's default, attention rescoring, needs both heads.
            mode = "ctc_prefix_beam_search" if self.config.loss.ctc_weight else "attention"
            remarks.append(
                f"With ctc_weight={self.config.loss.ctc_weight:g}, decode the export in WeNet's {mode} mode."
            )
        return remarks

    def _too_short_for_ctc(self, example: Example) -> bool:
        labels = self.units.encode(example.text)
        blanks = sum(first == second for first, second in itertools.pairwise(labels))
        frames = frame_count(self._sample_count(round(example.duration_s * SAMPLE_RATE)))
        return subsampled(frames, self.config.encoder.input_layer) < len(labels) + blanks

    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        model: Any = trainer.model
        decode = model.decode_ctc if self.config.loss.ctc_weight else model.decode_attention
        return list(map(self.units.decode, decode(*model.encoder(batch["features"], batch["frames"], self._chunk()))))

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        model: Any = trainer.model
        encoded, real = model.encoder(batch["features"], batch["frames"], self._chunk())
        if self.config.loss.ctc_weight:
            model.ctc_log_probs(encoded)
        else:
            model.left_decoder()(real[:, 0].long(), encoded, real)

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        state = {name: weights.read(name) for name in weights.names}
        write_folder(folder, self.train_yaml, self.config, self.units, self.statistics, state)


def _inputs(features: Tensor, labels: list[int]) -> Tensors:
    return {
        "features": features,
        "frames": torch.tensor(len(features)),
        "labels": torch.tensor(labels, dtype=torch.long),
        "label_count": torch.tensor(len(labels)),
    }


FAMILY = Wenet
