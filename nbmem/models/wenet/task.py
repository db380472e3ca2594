"""What WeNet learns: filter-bank features in, the joint CTC and attention loss of the transcript's units out.

A run records its choices in `from_data`, so that it can resume and export after its data has gone:

    units, global_cmvn  From scratch: the units and the feature statistics, which both come from the data.
    added_units         The symbols of the transcripts that the model had no unit for, in the order of their rows.
    replaces_unknown    Whether such symbols become <unk> instead, as in runs of earlier releases.
    skips_short_clips   Whether clips that are too short for CTC are skipped where CTC is the whole loss.
"""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from nbmem import migrations
from nbmem.data.audio import load_audio
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.new_rows import describe_symbols, require_trainable
from nbmem.models.recognition import RecognitionTask
from nbmem.models.wenet.config import SAMPLE_RATE, Config
from nbmem.models.wenet.features import HOP_SAMPLES, Statistics, augment, fbank, frame_count
from nbmem.models.wenet.folder import read_splitter, read_units, require
from nbmem.models.wenet.layers import MAX_POSITIONS, subsampled
from nbmem.models.wenet.model import HAS_UNIT_ROWS, WenetModel
from nbmem.models.wenet.spec import MAX_SECONDS
from nbmem.models.wenet.units import Units
from nbmem.settings import matches

STATISTICS_CLIPS = 200  # From scratch, CMVN is measured on at most this many clips.
LARGEST_CHUNK = 25  # In encoded frames: one second.
CONTROL_TOKEN = re.compile(r"<(blank|sos/eos|sos|eos|\|[^|<>]*\|)>", re.IGNORECASE)  # WeNet's own, or Whisper's.
DEFAULT_UNITS_PER_S = 20  # Fast English, spelt out. For forecasts without data.
MOST_UNITS_PER_S = 100  # No speech is this fast, so such a transcript belongs to another clip.
MOST_UNITS = MAX_POSITIONS - 1  # The decoder's first position is the start marker's.
MOST_SHARE_TOO_SHORT = 0.2  # Of the clips. If more are too short for CTC, the user is asked.


class WenetTask(RecognitionTask):
    """Trains both heads on transcripts, and gives the model a unit for every symbol in them."""

    def __init__(self, model: WenetModel, *, max_seconds: float, is_ctc_weight_chosen: bool) -> None:
        self._model = model
        self._max_seconds = max_seconds
        self._is_ctc_weight_chosen = is_ctc_weight_chosen
        self._is_new_run = False
        self._is_set_up = False
        self._training: Sequence[Clip] = []

    @property
    def units(self) -> Units:
        """The model's units, with those that this run adds. Known after `setup`."""
        return self._model.units

    @property
    def _config(self) -> Config:
        return self._model.config

    # Getting ready.

    def setup(self, examples: Sequence[Clip]) -> None:
        if self.from_data is None:
            self._is_new_run = True
            self._model.is_strict = True
            self.from_data = {"added_units": [], "replaces_unknown": False, "skips_short_clips": True}
        else:
            self.from_data = migrations.upgrade_wenet_choices(self.from_data)
        if self._model.source.random_weights:
            own_units, self._model.statistics = self._derive_from_data(examples)
        else:
            own_units, self._model.statistics = self._read_from_folder()
        self._use_units(own_units)
        self._training = examples
        self._is_set_up = True
        if self._is_new_run and not self._is_ctc_weight_chosen:
            self._require_room_for_ctc(examples)

    def _read_from_folder(self) -> tuple[Units, Statistics | None]:
        source = self._model.source
        units = read_units(source, self._config)
        if not self._config.cmvn:
            return units, None
        return units, Statistics.read(require(source, "global_cmvn"), self._config.features.num_mel_bins)

    def _derive_from_data(self, clips: Sequence[Clip]) -> tuple[Units, Statistics]:
        splitter = read_splitter(self._model.source, self._config)
        if "units" not in self.from_data:
            if not clips:
                raise InputError("With `random_weights`, the units come from the data. Set `data`.", setting="data")
            generator = torch.Generator().manual_seed(0)
            spread = clips[:: math.ceil(len(clips) / STATISTICS_CLIPS)]
            statistics = Statistics.measure(self._features(clip, 1.0, generator) for clip in spread)
            self.from_data["units"] = Units.gather((clip.text for clip in clips), splitter).symbols
            self.from_data["global_cmvn"] = asdict(statistics)
        return Units(self.from_data["units"], splitter), Statistics(**self.from_data["global_cmvn"])

    def _use_units(self, units: Units) -> None:
        """Give the model its own units, followed by all that this run has added."""
        added = self.from_data["added_units"]
        self._model.use_units(Units(units.own, units.splitter, added, self.from_data["replaces_unknown"]))

    def _require_room_for_ctc(self, clips: Sequence[Clip]) -> None:
        """Raise if CTC could learn nothing from much of the data. Its error rate would then never get low."""
        ctc_weight = self._config.loss.ctc_weight
        if not ctc_weight:
            return
        short = [clip for clip in clips if self._is_too_short_for_ctc(clip)]
        if len(short) > MOST_SHARE_TOO_SHORT * len(clips):
            raise InputError(
                f"{len(short):,} of {len(clips):,} clips, such as {short[0].file}, have more units than encoded "
                "frames, so the CTC head can neither learn nor write them. Check that the transcripts belong to the "
                f"clips. Then set `ctc_weight=0` to train only the decoder, or `ctc_weight={ctc_weight:g}` to go on.",
                setting="ctc_weight",
                choices={
                    "0": "Train and decode with the attention decoder alone.",
                    f"{ctc_weight:g}": "Keep the model's own loss. CTC learns from the other clips.",
                },
            )

    def preprocess(self, listing: Listing) -> Listing:
        """Skip the clips that cannot be learnt. In a new run, add a unit for each new symbol of the others.

        That includes the validation clips, so that their loss and error rates are those of their true transcripts.
        """
        kept = Listing([], list(listing.skipped), listing.notices)
        for clip in cast(list[Clip], listing.examples):
            fault = self._find_fault(clip)
            if fault:
                kept.skipped.append(Skipped(clip.file, fault))
            else:
                kept.examples.append(clip)
        if self._is_new_run:
            self.from_data["added_units"] += self.units.unknown(clip.text for clip in kept.examples)
            self._use_units(self.units)
        return kept

    def _find_fault(self, clip: Clip) -> str | None:
        """Return why the model cannot take this clip, if it cannot."""
        control_token = CONTROL_TOKEN.search(clip.text)
        if control_token:
            return f"has the control token {control_token[0]} in its text: remove it"
        if len(self.units.spell(clip.text)) > min(MOST_UNITS_PER_S * clip.duration_s, MOST_UNITS):
            return "has a transcript far too long for its sound"
        is_all_ctc = self._config.loss.ctc_weight == 1
        if is_all_ctc and self.from_data["skips_short_clips"] and self._is_too_short_for_ctc(clip):
            return "has more units than encoded frames, which CTC cannot learn: lower `ctc_weight`"
        if not self._is_new_run and (unknown := self.units.unknown([clip.text])):
            return f"has symbols that the run did not begin with: {describe_symbols(unknown)}"
        return None

    def _is_too_short_for_ctc(self, clip: Clip) -> bool:
        """Return whether CTC cannot align the clip. It needs a frame for each unit, and a blank between repeats."""
        units = self.units.spell(clip.text)
        blanks = sum(first == second for first, second in itertools.pairwise(units))
        samples = self._padded_length(round(clip.duration_s * SAMPLE_RATE))
        return self._encoded_frames(samples) < len(units) + blanks

    def probe(self, trainer: LoadedModel, examples: Sequence[Clip]) -> None:
        """Raise if training needs new units, and the layers that hold their rows are frozen."""
        if not self.units.added:
            return
        trained_symbols = {symbol for clip in self._training for symbol in self.units.spell(clip.text)}
        names = [
            name
            for name, _ in trainer.model.named_parameters()
            if HAS_UNIT_ROWS.fullmatch(name) and not matches(name, self._model.never_trained)
        ]
        require_trainable(trainer.model, names, [symbol for symbol in self.units.added if symbol in trained_symbols])

    def notices(self, trainer: LoadedModel, examples: Sequence[Clip]) -> list[str]:
        notices = []
        if self.units.added:
            notices.append(f"The model gets new units for {describe_symbols(self.units.added)}.")
        ctc_weight = self._config.loss.ctc_weight
        short_count = sum(map(self._is_too_short_for_ctc, self._training))
        if short_count and 0 < ctc_weight < 1:
            notices.append(
                f"{short_count:,} of {len(self._training):,} clips have more units than encoded frames, and train "
                "through the attention decoder alone."
            )
        if ctc_weight in (0, 1):  # WeNet's default decoding, attention rescoring, needs both heads.
            mode = "ctc_prefix_beam_search" if ctc_weight else "attention"
            notices.append(f"With `ctc_weight={ctc_weight:g}`, decode the export in WeNet's {mode} mode.")
        return notices

    # From examples to batches.

    def inputs(self, example: Clip, generator: torch.Generator, training: bool) -> Tensors:
        if example.duration_s > MAX_SECONDS:
            raise InputError(f"{example.file} is longer than {MAX_SECONDS} s, the most that WeNet takes. Cut it up.")
        rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
        if training:
            speed = rng.choice(self._config.features.speeds)
            features = augment(self._features(example, speed, generator), self._config.features, rng)
        else:
            features = self._features(example, 1.0, generator)
        return _as_inputs(features, self.units.encode(example.text))

    def largest_inputs(self, examples: Sequence[Clip]) -> Tensors:
        if examples:
            longest_s = max(clip.duration_s for clip in examples)
            unit_count = max(self._count_units(clip.text) for clip in examples)
        else:
            longest_s = self._max_seconds
            unit_count = int(longest_s * DEFAULT_UNITS_PER_S)
        slowest_rate = round(SAMPLE_RATE / min(self._config.features.speeds))
        samples = self._padded_length(math.ceil(longest_s * slowest_rate))
        features = torch.zeros(frame_count(samples), self._config.features.num_mel_bins)
        return _as_inputs(features, [1] * min(unit_count, MOST_UNITS))

    def _count_units(self, text: str) -> int:
        """Count a text's units. Before the units are known, count its characters, which are as many or more."""
        return len(self.units.spell(text)) if self._is_set_up else len(text)

    def _features(self, clip: Clip, speed: float, generator: torch.Generator) -> Tensor:
        """Return the clip's features. Its speed is changed by resampling to another rate than the model assumes.

        Dither is added in validation too. Without it, digital silence and the empty upper band of 8 kHz sound would
        look unlike anything in training.
        """
        wave = torch.tensor(load_audio(clip, round(SAMPLE_RATE / speed)))
        wave = functional.pad(wave, [0, self._padded_length(len(wave)) - len(wave)])
        return fbank(wave, self._config.features, generator)

    def _padded_length(self, samples: int) -> int:
        """Return the length that a clip is padded to with silence, because BatchNorm needs two encoded frames."""
        while self._encoded_frames(samples) < 2:
            samples += HOP_SAMPLES
        return samples

    def _encoded_frames(self, samples: int) -> int:
        return subsampled(frame_count(samples), self._config.encoder.input_layer)

    # The loss and the metrics.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        chunk = self._training_chunk(rng) if model.training else self._decoding_chunk()
        encoded, real = model.encoder(batch["features"], batch["frames"], chunk)
        total = model.loss(encoded, real, batch["labels"], batch["label_count"])
        return total, total.new_full((), len(encoded))

    def _training_chunk(self, rng: random.Random) -> int:
        """Return how many encoded frames a chunk of attention has in this step. 0 means no chunks.

        WeNet's draw depends on the padded length. This one does not, so that all the micro-batches of a step agree.
        """
        if not self._config.encoder.use_dynamic_chunk:
            return self._config.encoder.static_chunk_size
        if rng.random() < 0.5:
            return MAX_POSITIONS  # Full context as one huge chunk, so that every step needs the memory of the forecast.
        return rng.randint(1, LARGEST_CHUNK)

    def _decoding_chunk(self) -> int:
        """Return the chunk for validation. A model with dynamic chunks gets full context."""
        return 0 if self._config.encoder.use_dynamic_chunk else self._config.encoder.static_chunk_size

    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        model: Any = trainer.model
        encoded, real = model.encoder(batch["features"], batch["frames"], self._decoding_chunk())
        decode = model.decode_ctc if self._config.loss.ctc_weight else model.decode_attention
        return [self.units.decode(ids) for ids in decode(encoded, real)]

    def dry_predict(self, trainer: LoadedModel, batch: Tensors) -> None:
        model: Any = trainer.model
        encoded, real = model.encoder(batch["features"], batch["frames"], self._decoding_chunk())
        if self._config.loss.ctc_weight:
            model.ctc_log_probs(encoded)
        else:
            one_id_for_each_frame = real[:, 0].long()
            model.left_decoder()(one_id_for_each_frame, encoded, real)


def _as_inputs(features: Tensor, labels: list[int]) -> Tensors:
    return {
        "features": features,
        "frames": torch.tensor(len(features)),
        "labels": torch.tensor(labels, dtype=torch.long),
        "label_count": torch.tensor(len(labels)),
    }
