"""The modules against numbers that WeNet's own code gave."""

import json
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors import safe_open

from nbmem.models.wenet.config import FeatureConfig, read_config
from nbmem.models.wenet.features import Statistics, fbank
from nbmem.models.wenet.network import Network


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


class Fixture(dict):
    def __init__(self, shared, name):
        with safe_open(shared / f"models/parity/{name}.safetensors", "pt") as file:
            super().__init__(file.get_tensors())
            self.metadata = file.metadata()

    def under(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.items() if key.startswith(prefix)}

    def model(self, **loss):
        config = read_config(json.loads(self.metadata["config"]))
        model = Network(replace(config, loss=replace(config.loss, **loss)), config.unit_count, None)
        model.load_state_dict(self.under("w."))
        return model.eval()

    def encode(self, model, chunk=0):
        return model.encoder(self["in.feats"], self["in.feats_lengths"], chunk)

    def loss(self, model, chunk=0):
        labels = self["in.target"].clamp(min=0)
        return model.loss(*self.encode(model, chunk), labels, self["in.target_lengths"]) / len(labels)


@pytest.fixture(params=["wenet_conformer", "wenet_u2pp"])
def fixture(request, shared):
    return Fixture(shared, request.param)


def test_encoder_and_ctc_head(fixture):
    model = fixture.model()
    close(model.encoder.embed(model.encoder.global_cmvn(fixture["in.feats"])), fixture["mid.subsampled"])
    close(fixture.encode(model)[0], fixture["out.encoder_out"])
    log_probs, lengths = model(fixture["in.feats"], fixture["in.feats_lengths"])
    close(log_probs, fixture["out.ctc_log_probs"])
    assert lengths.tolist() == fixture["out.encoder_lens"].tolist()


def test_decoders(fixture):
    model = fixture.model()
    encoded, real = fixture.encode(model)
    for decoder, _, backwards in model.decoders_in_loss():
        for row, padded in enumerate(fixture["in.target"].tolist()):
            labels = [label for label in padded if label >= 0]
            ids = torch.tensor([[model.sos, *(labels[::-1] if backwards else labels)]])
            expected = fixture["out.r_decoder_logits" if backwards else "out.decoder_logits"][row, : ids.size(1)]
            close(decoder(ids, encoded[row, None], real[row, None])[0], expected)


@pytest.mark.parametrize(("name", "ctc_weight"), [("loss", 0.3), ("loss_att", 0), ("loss_ctc", 1)])
def test_losses(fixture, name, ctc_weight):
    close(fixture.loss(fixture.model(ctc_weight=ctc_weight)), fixture[f"out.{name}"])
    close(fixture.loss(fixture.model(ctc_weight=ctc_weight).train()), fixture[f"train.{name}"])
    if "chunk4.loss" in fixture:
        close(fixture.encode(fixture.model(), chunk=4)[0], fixture["chunk4.encoder_out"])
        close(fixture.loss(fixture.model(ctc_weight=ctc_weight), chunk=4), fixture[f"chunk4.{name}"])


def test_gradients_and_batch_statistics(fixture):
    model = fixture.model().train()
    fixture.loss(model).backward()
    close({name: parameter.grad for name, parameter in model.named_parameters()}, fixture.under("grad."))
    for name, expected in fixture.under("train.encoder.").items():
        close(model.encoder.get_buffer(name), expected)


def test_buffers_that_old_checkpoints_lack_are_built_alike(fixture):
    config = read_config(json.loads(fixture.metadata["config"]))
    model = Network(config, config.unit_count, Statistics(**json.loads(fixture.metadata["global_cmvn"])))
    built = {name: buffer for name, buffer in model.named_buffers() if name.endswith((".pe", ".mean", ".istd"))}
    assert len(built) >= 4
    close(built, {name: fixture[f"w.{name}"] for name in built})


def test_filter_bank(shared):
    fixture = Fixture(shared, "kaldi_fbank")
    close(fbank(fixture["in.wave"][0], FeatureConfig(), torch.Generator()), fixture["out.fbank"], 1e-3)


@pytest.mark.parametrize("name", ["wenet-conformer", "wenet-u2pp"])
def test_full_size_keys_and_shapes(shared, name):
    folder = shared / "models/configs" / name
    config = read_config(yaml.safe_load((folder / "train.yaml").read_text()))
    with torch.device("meta"):
        model = Network(config, config.unit_count, None)
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    assert shapes == json.loads((folder / "state_dict_shapes.json").read_text())
