"""F5-TTS, Vocos and WeNet against what upstream's code gave for seeded weights. It needs no reference data."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nbmem.models.f5 import flow, sound, vocoder
from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.backbones import BACKBONES
from nbmem.models.f5.text import tokenize
from nbmem.models.family import load_family
from nbmem.models.wenet.config import FeatureConfig, read_config
from nbmem.models.wenet.features import Statistics, fbank
from nbmem.models.wenet.network import Network
from nbmem.recipe import Recipe
from nbmem.training.weights import build_empty
from tests.models import seeded
from tests.models.seeded import filled, gradients, layout, summary

UPSTREAM = json.loads(Path(__file__).with_name("upstream_numbers.json").read_bytes())


def assert_as_upstream(case, ours, tolerance=2e-5):
    assert ours == {name: pytest.approx(value, abs=tolerance, rel=2e-5) for name, value in UPSTREAM[case].items()}


@pytest.mark.parametrize("case", seeded.F5_CASES)
def test_f5_predictions_loss_gradients_and_samples(case):
    (backbone, arch), batch = seeded.F5_CASES[case], seeded.f5_batch()
    model = filled(BACKBONES[backbone](Architecture(backbone=backbone, **arch)))
    noise, mel, ids, *time_and_valid = (batch[name] for name in ("noise", "mel", "ids", "time", "valid"))
    total, count = flow.flow_loss(model, batch, torch.float32)
    ours = {
        "velocity": summary(model(noise, mel, ids, *time_and_valid)),
        "velocity without conditions": summary(model(noise, 0 * mel, ids, *time_and_valid, True)),
        "loss": (total / count).item(),
        "gradients": gradients(model, total / count),
        "sample": summary(flow.continue_mel(model, mel[:1, :8], ids[:1], noise[:1], 4, torch.float32)),
    }
    assert_as_upstream(case, ours)


@pytest.mark.parametrize("case", seeded.WENET_CASES)
def test_wenet_encoder_losses_gradients_and_statistics(case):
    config = read_config(seeded.WENET_CASES[case])
    model = filled(Network(config, config.unit_count, Statistics(**seeded.CMVN)))
    features, lengths, labels, counts = seeded.wenet_batch()
    ours = {"encoded": summary(model.encoder(features, lengths)[0]), "ctc": summary(model(features, lengths)[0])}
    if config.encoder.use_dynamic_chunk:
        ours["encoded in chunks"] = summary(model.encoder(features, lengths, 4)[0])
    encoded = model.train().encoder(features, lengths)
    for name, ctc_weight in (("loss_att", 0), ("loss_ctc", 1), ("loss", config.loss.ctc_weight)):
        model.loss_config = replace(config.loss, ctc_weight=ctc_weight)
        loss = model.loss(*encoded, labels.clamp(min=0), counts) / len(labels)
        ours[name] = loss.item()
    buffers = [buffer for name, buffer in sorted(model.named_buffers()) if name.endswith(("mean", "istd", "var"))]
    assert_as_upstream(case, ours | {"gradients": gradients(model, loss), "statistics": summary(*buffers)})


def test_mel_frames_filter_bank_and_vocoder():
    spectrum = filled(vocoder.Vocos(16, 24, 2))(seeded.draw("frames", 1, 6, 100))
    ours = {
        "f5 mel": summary(sound.log_mel(seeded.wave())),
        "kaldi fbank": summary(fbank(seeded.wave(), FeatureConfig(), torch.Generator())),
        "vocos wave": summary(100 * vocoder.to_wave(spectrum)),
    }
    assert_as_upstream("sound", ours, 2e-4)


def test_f5_tokens():
    assert ["|".join(tokenize(text)) for text in seeded.TEXTS] == UPSTREAM["tokens"]


@pytest.mark.parametrize("name", UPSTREAM["layouts"])
def test_full_size_keys_and_shapes(name):
    released = vocoder.vocoder_network(vocoder.find_vocoder(load_family(Recipe("f5-mmdit")).source))
    part = released if name == "vocos" else load_family(Recipe(name)).model.network()
    assert layout(build_empty(part)) == UPSTREAM["layouts"][name]
