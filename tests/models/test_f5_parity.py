"""Our modules against numbers that upstream's code produced."""

import json

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from nbmem.models import catalog
from nbmem.models.f5 import flow, sound, vocoder
from nbmem.models.f5.architecture import Architecture, read_architecture
from nbmem.models.f5.backbones import BACKBONES
from nbmem.models.f5.text import Vocabulary, read_tokens, tokenize
from nbmem.models.family import load_family
from nbmem.recipe import Recipe


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def shapes(module):
    return {key: list(tensor.shape) for key, tensor in module.state_dict().items()}


@pytest.fixture(params=["dit_v1", "dit_v0", "dit_options", "unett", "mmdit"])
def case(request, shared):
    file = shared / f"models/parity/f5_{request.param}.safetensors"
    with safe_open(file, "pt") as opened:
        backbone, config = opened.metadata()["backbone"], json.loads(opened.metadata()["config"])
    model, stored = BACKBONES[backbone](Architecture(backbone=backbone, **config)).eval(), load_file(file)
    model.load_state_dict(under("w.transformer.", stored))
    return model, stored


def test_predictions(case):
    model, stored = case
    noisy, known, ids, time, valid = (stored[f"in.{name}"] for name in ("x", "cond", "text", "time", "mask"))
    close(model.time_embed(time, torch.float32)[:, 0], stored["mid.time_embed"])
    close(model(noisy, known, ids + 1, time, valid), stored["out.pred"])
    close(model(noisy, known, ids + 1, time, torch.ones_like(valid)), stored["out.pred_no_mask"])
    close(model(noisy, 0 * known, ids + 1, time, valid), stored["out.pred_drop_audio"])
    close(model(noisy, 0 * known, ids + 1, time, valid, True), stored["out.pred_drop_both"])


def test_loss_and_gradients(case):
    model, stored = case
    batch = under("in.", stored)
    batch |= {"ids": batch["text"] + 1, "span": batch["span_mask"], "valid": batch["mask"]}
    total, count = flow.flow_loss(model, batch, torch.float32)
    close(total / count, stored["out.loss"])
    (total / count).backward()
    close({name: weight.grad for name, weight in model.named_parameters()}, under("grad.transformer.", stored))


def test_sampling(case):
    model, stored = case
    given = under("sample.", stored)
    ours = flow.continue_mel(model, given["cond"], given["text"] + 1, given["noise"], 8, torch.float32)
    close(torch.cat([given["cond"], ours], 1), given["out"])


def test_mel(shared):
    stored = load_file(shared / "models/parity/f5_mel.safetensors")
    close(sound.filterbank(), stored["mid.filterbank"])
    close(sound.log_mel(stored["in.wave"][0]).T, stored["out.mel"][0], 1e-3)


def test_vocos(shared):
    stored, model = load_file(shared / "models/parity/vocos.safetensors"), vocoder.Vocos(32, 96, 2)
    model.load_state_dict({key: stored[f"w.{key}"] for key in model.state_dict()})
    close(model.backbone(stored["in.mel"].mT), stored["mid.backbone"])
    close(vocoder.to_wave(model(stored["in.mel"].mT)), stored["out.wave"])


@pytest.mark.parametrize("chinese", [False, True])
def test_tokens(shared, chinese):
    if chinese:
        pytest.importorskip("rjieba")
    vocabulary = Vocabulary(read_tokens(shared / "data/f5-vocab/vocab.txt"))
    cases = json.loads((shared / "models/parity/f5_tokenizer.json").read_bytes())
    for stored in cases[4:] if chinese else cases[:4]:
        assert tokenize(stored["text"]) == stored["tokens"]
        assert (vocabulary.encode(stored["text"]) - 1).tolist() == stored["ids"]


@pytest.mark.parametrize("name", ["f5tts-v1-base", "e2tts-base", "f5-mmdit"])
def test_full_size_equals_the_released_config_keys_and_shapes(shared, name):
    folder, family = shared / "models/configs" / name, load_family(Recipe(name))
    released = yaml.safe_load(next(folder.glob("*.yaml")).read_bytes())["model"]
    assert family.model.architecture == read_architecture(released, 2545, name)
    with torch.device("meta"):
        model = family.model.network().build()
    stored = json.loads((folder / "state_dict_shapes.json").read_bytes())
    assert shapes(model) == {key.removeprefix("transformer."): shape for key, shape in stored.items()}
    assert sum(weight.numel() for weight in model.parameters()) == catalog.models()[name][1].parameters


def test_full_size_vocos_lacks_only_the_fixed_windows_and_filters(shared):
    stored = json.loads((shared / "models/configs/vocos-mel-24khz/state_dict_shapes.json").read_bytes())
    with torch.device("meta"):
        model = vocoder.Vocos(**vocoder.RELEASED_SIZES)
    assert shapes(model) == {key: shape for key, shape in stored.items() if not key.endswith((".window", ".fb"))}
