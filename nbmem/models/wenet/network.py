"""WeNet's whole network: its joint CTC and attention loss, and greedy decoding by either head."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.wenet.config import Config
from nbmem.models.wenet.features import Statistics
from nbmem.models.wenet.layers import Decoder, Encoder

BLANK = 0  # CTC's unit for "nothing new".
IGNORED = -1  # The target that cross-entropy skips.


class WeightedDecoder(NamedTuple):
    """A decoder, with its share of the loss."""

    decoder: Decoder
    weight: float
    reads_backwards: bool


class Network(nn.Module):
    """An encoder with two heads: a linear layer for CTC, and one or two attention decoders.

    `forward` is the encoder and the CTC head, and compiles with `torch.jit.script`. The other methods take what the
    encoder returns: the `encoded` frames, and the mask `real` [batch, 1, frames] of those that are not padding.
    """

    def __init__(self, config: Config, unit_count: int, statistics: Statistics | None) -> None:
        super().__init__()
        self.loss_config = config.loss
        self.sos = config.sos % unit_count
        self.eos = config.eos % unit_count
        width = config.encoder.output_size
        self.encoder = Encoder(config, statistics)
        self.decoder: Any = Decoder(config.decoder, width, unit_count, config.decoder.num_blocks)
        if config.bidirectional:
            right_decoder = Decoder(config.decoder, width, unit_count, config.decoder.r_num_blocks)
            self.decoder = nn.ModuleDict({"left_decoder": self.decoder, "right_decoder": right_decoder})
        self.ctc = nn.ModuleDict({"ctc_lo": nn.Linear(width, unit_count)})

    def forward(self, features: Tensor, lengths: Tensor, chunk: int = 0) -> tuple[Tensor, Tensor]:
        """Return CTC's log-probabilities, and each clip's number of encoded frames."""
        encoded, real = self.encoder(features, lengths, chunk)
        return self.ctc_log_probs(encoded), real.sum([1, 2])

    def ctc_log_probs(self, encoded: Tensor) -> Tensor:
        """Return the fp32 log-probability of each unit at each frame."""
        return self.ctc["ctc_lo"](encoded).log_softmax(2, dtype=torch.float32)

    def left_decoder(self) -> Decoder:
        """Return the decoder that reads from left to right, which may be the only one."""
        return getattr(self.decoder, "left_decoder", self.decoder)

    def decoders_in_loss(self) -> list[WeightedDecoder]:
        """Return the decoders whose share of the loss is not 0."""
        attention_weight = 1 - self.loss_config.ctc_weight
        reverse_weight = self.loss_config.reverse_weight
        decoders = [WeightedDecoder(self.left_decoder(), attention_weight * (1 - reverse_weight), False)]
        if reverse_weight:
            decoders.append(WeightedDecoder(self.decoder.right_decoder, attention_weight * reverse_weight, True))
        return [one for one in decoders if one.weight]

    def loss(self, encoded: Tensor, real: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        """Return the loss, summed over the clips. `counts` is how many labels each has before its padding."""
        total = encoded.new_zeros((), dtype=torch.float32)
        if self.loss_config.ctc_weight:
            log_probs = self.ctc_log_probs(encoded).transpose(0, 1)
            frames = real.sum([1, 2])
            # A clip with fewer frames than labels has no alignment. Its infinite loss counts as 0, as in WeNet.
            ctc_loss = functional.ctc_loss(log_probs, labels, frames, counts, BLANK, "sum", zero_infinity=True)
            total = self.loss_config.ctc_weight * ctc_loss
        # For each position, the index of the label that stands there when a transcript is reversed.
        from_end = (counts[:, None] - 1 - torch.arange(labels.size(1), device=labels.device)).clamp(min=0)
        for decoder, weight, reads_backwards in self.decoders_in_loss():
            ordered = labels.gather(1, from_end) if reads_backwards else labels
            total = total + weight * self._decoder_loss(decoder, encoded, real, ordered, counts)
        return total

    def _decoder_loss(self, decoder: Decoder, encoded: Tensor, real: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        """Return WeNet's smoothed loss: the KL divergence from targets that spread `lsm_weight` over the wrong units.

        That is the cross-entropy less the targets' entropy, which avoids making the targets as a tensor.
        """
        ids = functional.pad(labels, [1, 0], value=self.sos)
        logits = decoder(ids, encoded, real).flatten(0, 1).float()
        past_end = torch.arange(labels.size(1) + 1, device=labels.device) - counts[:, None]
        targets = functional.pad(labels, [0, 1]).masked_fill(past_end == 0, self.eos).masked_fill(past_end > 0, IGNORED)

        smoothing = self.loss_config.lsm_weight
        unit_count = logits.size(1)
        per_wrong_unit = smoothing / (unit_count - 1)
        entropy = 0.0
        if smoothing:
            entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(per_wrong_unit)
        # torch spreads its smoothing over all units, the right one too. This much gives each wrong unit WeNet's share.
        torch_smoothing = per_wrong_unit * unit_count
        cross_entropy = functional.cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORED, reduction="sum", label_smoothing=torch_smoothing
        )
        return cross_entropy - entropy * (counts + 1).sum()

    def decode_ctc(self, encoded: Tensor, real: Tensor) -> list[list[int]]:
        """Return each clip's units: the likeliest at each frame, without repeats and blanks."""
        paths = self.ctc_log_probs(encoded).argmax(2).masked_fill(~real[:, 0], BLANK).tolist()
        return [[unit for unit, _ in itertools.groupby(path) if unit != BLANK] for path in paths]

    def decode_attention(self, encoded: Tensor, real: Tensor) -> list[list[int]]:
        """Return each clip's units by greedy decoding, which stops at one unit for each encoded frame."""
        ids = torch.full((len(encoded), 1), self.sos, device=encoded.device)
        has_ended = torch.zeros(len(encoded), dtype=torch.bool, device=encoded.device)
        for frame_is_real in real[:, 0].unbind(1):
            following = self.left_decoder()(ids, encoded, real)[:, -1].argmax(1)
            has_ended |= (following == self.eos) | ~frame_is_real
            if has_ended.all():
                break
            ids = torch.cat([ids, following.masked_fill(has_ended, self.eos)[:, None]], 1)
        return [[unit for unit in row[1:] if unit != self.eos] for row in ids.tolist()]
