"""Flux as one file, written and read."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe, Run
from nbmem.models import catalog
from nbmem.models.diffusion.original_names import pack, vae_at
from nbmem.models.family import load_family
from nbmem.models.flux.layout import LAYOUT
from nbmem.training.weights import Weights, build_empty
from nbmem.worker.jobs import export
from tests.models.pictures import (
    enlarged,
    notices,
    set_up,
    stock_pipeline,
)

pytest_plugins = ["tests.services"]


class Tensors(dict):
    """Tensors in memory, as an exporter is given a run's."""

    names = property(list)
    read = dict.get

    def spec(self, name):
        return self[name].dtype, self[name].shape


def narrow_weights(model):
    """Return weights of two columns, with the released names and row counts, which diffusers' converter relies on."""
    family, generator = load_family(Recipe(model)), torch.Generator().manual_seed(0)
    family.model.pipeline.changes["transformer"] = {"num_layers": 2, "num_single_layers": 2}
    return Tensors(
        (name, torch.randn((len(weight), 2)[: weight.ndim], generator=generator).bfloat16())
        for name, weight in build_empty(family.model.network()).named_parameters()
    )


@pytest.mark.parametrize("model", ["flux.1-dev", "flux.1-schnell"])
@pytest.mark.parametrize("fp8", [False, True])
def test_the_single_file_round_trips_through_diffusers_converter(model, fp8, tmp_path):
    weights = narrow_weights(model)
    weights["proj_out.weight"][0, 0] = 1000
    LAYOUT.write(tmp_path / "flux.safetensors", weights, fp8)
    original = load_file(tmp_path / "flux.safetensors")
    back = convert_flux_transformer_checkpoint_to_diffusers(original)
    assert not original and back.keys() == weights.keys()
    for name, tensor in weights.items():
        expected = tensor.clamp(max=448).to(torch.float8_e4m3fn) if fp8 and tensor.ndim == 2 else tensor
        assert back[name].dtype == expected.dtype and torch.equal(back[name].float(), expected.float())


@pytest.fixture(scope="module")
def truth(tiny):
    shards = Path(tiny("flux").model).glob("transformer/*.safetensors")
    return Tensors(item for shard in shards for item in load_file(shard).items())


@pytest.fixture
def original(truth, tmp_path):
    LAYOUT.write(tmp_path / "original.safetensors", truth, fp8=False)
    return load_file(tmp_path / "original.safetensors")


@pytest.fixture
def beside(tiny, tmp_path):
    """The tiny pipeline without its transformer's weights."""
    return shutil.copytree(tiny("flux").model, tmp_path / "model", ignore=shutil.ignore_patterns("diffusion*-of-*"))


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def without(part, tensors):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


def read_back(file):
    recipe = Recipe(file)
    part = load_family(recipe).model.network()
    model = build_empty(part)
    weights = Weights(part, model, recipe)
    return {name: weights.read(name) for name in model.state_dict()}


def all_in_one(tensors):
    others = {"vae.decoder.conv_in.weight": torch.ones(2), "text_encoders.clip_l.logit_scale": torch.ones(())}
    return prefixed("model.diffusion_model.", tensors) | others


SHAPES = {
    "plain.safetensors": lambda original, _: original,
    "old.sft": lambda original, _: original,
    "Upper Case.SAFETENSORS": lambda original, _: prefixed("diffusion_model.", original),
    "all-in-one.safetensors": lambda original, _: all_in_one(original),
    "norms.safetensors": lambda original, _: {key.replace(".scale", ".weight"): one for key, one in original.items()},
    "diffusers.safetensors": lambda _, truth: dict(truth),
    "diffusers-prefixed.safetensors": lambda _, truth: prefixed("transformer.", truth),
    "plain.pt": lambda original, _: original,
    "wrapped.ckpt": lambda original, _: {"state_dict": prefixed("model.diffusion_model.", original), "step": 3},
    "diffusers.bin": lambda _, truth: dict(truth),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_file_gives_the_same_network_however_it_was_saved(name, original, truth, beside):
    save = torch.save if name.endswith((".pt", ".ckpt", ".bin")) else save_file
    save(SHAPES[name](original, truth), beside / name)
    torch.testing.assert_close(read_back(beside / name), dict(truth), rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [None, "scale_weight", "weight_scale"])
def test_fp8_is_widened_and_its_scales_are_applied(suffix, original, truth, beside):
    for name in [name for name, tensor in original.items() if tensor.ndim == 2]:
        scale = original[name].abs().max().float() / 448 if suffix else 1
        original[name] = (original[name].float() / scale).to(torch.float8_e4m3fn)
        if suffix:
            original[name.removesuffix("weight") + suffix] = scale
    save_file(original, beside / "fp8.safetensors")
    torch.testing.assert_close(read_back(beside / "fp8.safetensors"), dict(truth), rtol=0.07, atol=2**-9)


NF4 = {"img_in.weight.quant_state.bitsandbytes__nf4": torch.ones(2, dtype=torch.uint8)}
REFUSED = {
    "LoRA": lambda _: {"lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": torch.ones(2, 2)},
    "a LoRA": lambda _: {"transformer.single_transformer_blocks.0.attn.to_q.lora_A.weight": torch.ones(2, 2)},
    "quantized": lambda original: original | NF4,
    "integers": lambda original: original | {"txt_in.weight": torch.ones(32, 16, dtype=torch.int8)},
    "lacks vector_in": lambda original: without("vector_in", original),
    "lacks single_blocks.0.": lambda original: without("single_blocks.0.", original),
    "Flux Fill": lambda original: original | {"img_in.weight": torch.ones(32, 96)},
    "several networks": lambda original: original | prefixed("ema.", {"vector_in.in_layer.weight": torch.ones(2)}),
    "holds no weights of": lambda _: {"model.diffusion_model.joint_blocks.0.weight": torch.ones(2)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_trained_is_refused_by_its_header(message, original, tmp_path):
    save_file(REFUSED[message](original), tmp_path / "flux.safetensors")
    with pytest.raises(InputError, match=message):
        catalog.find(str(tmp_path / "flux.safetensors"))


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "flux-Q4.gguf").write_bytes(b"GGUF" + bytes(20))
    with pytest.raises(InputError, match="GGUF file"):
        catalog.find(str(tmp_path / "flux-Q4.gguf"))


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_half_a_download_is_refused(save, original, tmp_path):
    file = tmp_path / "flux"
    save(original, file)
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(InputError, match="damaged or incomplete"):
        catalog.find(str(file))


def test_a_torch_file_has_no_header_and_is_refused_as_it_loads(original, beside):
    torch.save(original | {"img_in.weight": torch.ones(32, 96)}, beside / "fill.pt")
    with pytest.raises(InputError, match=r"img_in.weight in .*fill.pt .* \(32, 96\)"):
        read_back(beside / "fill.pt")


def test_a_file_is_recognised_without_torch(original, tmp_path):
    torch.save(original, tmp_path / "dev.pt")
    save_file(without("guidance_in", original), tmp_path / "schnell.safetensors")
    code = "from nbmem.models.catalog import find; import sys; print(*(find(one)[1].hub_id for one in sys.argv[1:]))"
    command = [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", *sorted(tmp_path.glob("[ds]*"))]
    assert subprocess.check_output(command, text=True).split() == [
        f"black-forest-labs/FLUX.1-{version}" for version in ("dev", "schnell")
    ]


@pytest.mark.slow
def test_a_forecast_counts_the_files_blocks_and_downloads_no_transformer(original, tmp_path, hub, forecast_here):
    file = tmp_path / "pruned.safetensors"
    save_file(without("guidance_in", original), file)
    recipe = Recipe(file)
    family = load_family(recipe)
    model, entry = build_empty(family.model.network()), family.source.entry
    assert (len(family.model.blocks(model)), family.task.main_encoder.lengths.padded) == (3, 256)
    assert entry.parameters == model.num_parameters() and "Apache" in entry.licence
    assert entry.download_bytes == pytest.approx(9.94e9, rel=0.01)
    assert forecast_here(recipe, "t4").estimate.fits
    assert hub.requests == []


def test_a_file_trains_resumes_and_exports_as_its_pipeline_does(original, beside, tiny, train_here, tmp_path):
    file = beside / "mine.safetensors"
    save_file(all_in_one(original), file)
    recipe = tiny("flux").replace(train="last:1", steps=2, sample_share=0)
    whole, out = train_here(recipe), tmp_path / "run"
    stopped = train_here(recipe.replace(model=file), out, lambda: bool(Run(out).losses))
    assert (stopped.status, stopped.steps) == ("stopped", 1)
    run = train_here(recipe.replace(model=file), out)
    assert run.losses == whole.losses
    assert "The file does not hold them whole" in " ".join(run.history.notices)
    torch.testing.assert_close(
        *(stock_pipeline(one.model).transformer.state_dict() for one in (run, whole)), rtol=0, atol=0
    )
    again = load_file(export(run.folder, None, "last", "comfyui"))
    changed = {name for name, tensor in original.items() if not torch.equal(again[name].float(), tensor.float())}
    assert changed and all(name.startswith("single_blocks.1.") for name in changed)


def test_the_text_encoders_and_the_vae_in_a_file_are_those_that_train_and_are_exported(
    original, beside, tiny, train_here, tmp_path
):
    """The file's differ from those of the pipeline that it lies in, and its T5 is in scaled fp8."""
    tuned = tiny("flux")
    for component, layer in (("text_encoder", ".fc2."), ("text_encoder_2", ".wo."), ("vae", "conv_in.")):
        tuned = enlarged(tuned, tmp_path / component, component, {layer: 4})

    def tensors_of(component):
        shards = Path(tuned.model, component).glob("*.safetensors")
        return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}

    t5 = tensors_of("text_encoder_2")
    layer = "encoder.block.0.layer.1.DenseReluDense.wo"
    codes = t5[f"{layer}.weight"].to(torch.float8_e4m3fn)
    t5[f"{layer}.weight"] = 2 * codes.bfloat16()
    for shard in Path(tuned.model, "text_encoder_2").glob("*.safetensors"):
        save_file({name: t5[name] for name in load_file(shard)}, shard, {"format": "pt"})
    t5 |= {f"{layer}.weight": codes, f"{layer}.scale_weight": torch.tensor(2.0)}
    pipeline = load_family(tuned).model.pipeline
    vae = pack(vae_at("vae.", pipeline.config("vae")), pipeline.frozen_tensors("vae"))
    file = beside / "all.safetensors"
    save_file(
        prefixed("model.diffusion_model.", original)
        | prefixed("text_encoders.clip_l.transformer.", tensors_of("text_encoder"))
        | prefixed("text_encoders.t5xxl.transformer.", t5)
        | {name: read() for name, (_, read) in vae.items()},
        file,
    )

    expected = train_here(tuned.replace(steps=1, sample_share=0))
    run = train_here(tuned.replace(model=file, steps=1, sample_share=0))
    assert run.losses == expected.losses
    exports = stock_pipeline(run.model), stock_pipeline(expected.model)
    for component in ("text_encoder", "text_encoder_2", "vae"):
        torch.testing.assert_close(*(getattr(export, component).state_dict() for export in exports), rtol=0, atol=0)
    assert not set_up(tuned.replace(model=file), from_data={}).model.pipeline.in_file  # As a release stored it.


@pytest.mark.slow
def test_a_file_on_its_own_gets_the_rest_from_the_released_model(original, tiny, tmp_path, hub, train_here):
    hub.models["black-forest-labs/FLUX.1-dev"] = Path(tiny("flux").model)
    file = tmp_path / "mine.safetensors"
    save_file(original, file)
    recipe = tiny("flux").replace(steps=1, sample_share=0)
    assert "those of black-forest-labs/FLUX.1-dev: text_encoder" in notices(recipe.replace(model=file))
    assert train_here(recipe.replace(model=file)).losses == train_here(recipe).losses
    assert not list(hub.cache.glob("*/snapshots/*/transformer/*.safetensors*"))
