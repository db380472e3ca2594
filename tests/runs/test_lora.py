"""LoRA against peft, and adapters as files: trained, extracted and merged."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe, hardware
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.runs.folder import Extraction, read_record
from nbmem.training.adapter_files import COMFYUI_FILE, DIFFUSERS_FILE, PEFT_CONFIG, PEFT_FILE, read_adapter
from nbmem.training.loop import open_trainer
from nbmem.worker import jobs
from nbmem.worker.doctor import plain_plan

LORA = {"lora": 2, "lora_alpha": 6, "steps": 2, "sample_share": 0}


@pytest.mark.parametrize("name", catalog.families())
def test_the_loss_and_its_gradients_are_pefts_and_the_merged_model_is_the_same(tiny, train_here, name):
    run = train_here(tiny(name).replace(**LORA, lr=5e-3))  # So that the change outweighs its rounding to bf16.
    family = load_family(tiny(name))
    examples = Dataset.read(run.recipe).preprocessed(family).validation[:1]
    folder, checkpoint = run.folder / "lora", run.folder / "saves/step-000002/weights.safetensors"

    def loss_and_gradients(saved, adapt=lambda model: None, **changes):
        plan, device = plain_plan(tiny(name), **changes), Device(hardware.this_cpu())
        with open_trainer(family, plan, device, examples, lambda *_: None, saved, trains=False) as trainer:
            adapt(trainer.model)
            trainer.model.eval()
            (loss := trainer.loss(trainer.batch(examples))[0]).backward()
            named = trainer.model.named_parameters()
            return loss.item(), {key.split(".default")[0]: one.grad.clone() for key, one in named if "lora_" in key}

    def with_peft(model):
        for layer in (one for one in model.modules() if isinstance(one, torch.nn.Linear)):
            layer._forward_pre_hooks.clear()  # The guards for fp16, which would not enclose peft's adapters.
            layer._forward_hooks.clear()
        if family.exporter.lora_component:
            model.load_lora_adapter(load_file(folder / DIFFUSERS_FILE), prefix=family.exporter.lora_component)
        else:
            peft.PeftModel.from_pretrained(model, folder, is_trainable=True)

    ours, theirs = loss_and_gradients([checkpoint], **LORA), loss_and_gradients([], with_peft)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5) and ours[0] != loss_and_gradients([])[0]
    # In diffusers' file the scale is part of B, which changes B's gradient and not A's.
    keys = [key for key in ours[1] if key.endswith("lora_A") or not family.exporter.lora_component]
    assert keys and ours[1].keys() == theirs[1].keys()
    torch.testing.assert_close(*({key: one[1][key] for key in keys} for one in (ours, theirs)), rtol=1e-3, atol=1e-5)
    merged = train_here(tiny(name).replace(model=run.model, steps=1, sample_share=0)).before["loss"]
    assert abs(merged - run.after["loss"]) < 0.1 * abs(run.before["loss"] - run.after["loss"])


def test_it_starts_as_the_base_model_in_fewer_bytes_and_resumes_exactly(tiny, train_here, tmp_path):
    recipe = tiny("language").replace(steps=4, sample_share=0, precision="fp16-mixed", ema=True)
    full, lora = train_here(recipe), train_here(recipe := recipe.replace(lora=2))
    assert lora.before["loss"] == pytest.approx(full.before["loss"], rel=1e-3) and lora.peak_bytes < full.peak_bytes
    assert lora.forecast_bytes == pytest.approx(lora.peak_bytes, rel=0.03)
    stopped = train_here(recipe, tmp_path, should_stop=lambda: b'"step": 2' in (tmp_path / "events.jsonl").read_bytes())
    assert stopped.steps == 2 and train_here(recipe, tmp_path).losses == lora.losses
    assert (tmp_path / "lora" / PEFT_FILE).read_bytes() == (lora.folder / "lora" / PEFT_FILE).read_bytes()


def test_the_stock_flux_pipeline_loads_an_adapter_that_was_trained_over_nf4(tiny, train_here):
    from diffusers import FluxPipeline

    run = train_here(tiny("flux").replace(**LORA, frozen_precision="nf4", train="attention"))
    pipeline = FluxPipeline.from_pretrained(run.recipe.model)
    pipeline.load_lora_weights(run.folder / "lora")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    merged = load_file(run.model / "transformer/diffusion_pytorch_model.safetensors")
    base = FluxPipeline.from_pretrained(run.recipe.model).transformer.state_dict()
    changed = {name for name in merged if not torch.equal(merged[name].float(), base[name].float())}
    assert changed and all(".attn." in name for name in changed)
    for name, fused in pipeline.transformer.state_dict().items():
        torch.testing.assert_close(fused.bfloat16(), merged[name], rtol=2**-7, atol=1e-6)


def test_fused_layers_make_one_adapter_for_comfyui(tiny, train_here):
    run = train_here(tiny("hunyuandit").replace(**LORA, train="*.to_q,*.to_v"))
    ours, theirs = read_adapter(run.folder / "lora"), load_file(run.folder / "lora" / COMFYUI_FILE)
    down, up = (theirs[f"diffusion_model.blocks.0.attn1.Wqkv.lora_{side}.weight"] for side in "AB")
    query, value = (3 * b @ a for a, b in (ours.factors[f"blocks.0.attn1.to_{one}"] for one in "qv"))
    assert query.any() and torch.allclose(up @ down, torch.cat([query, torch.zeros_like(query), value]), atol=1e-9)
    assert {key.split(".")[4] for key in theirs} == {"Wqkv", "q_proj", "kv_proj"}


@pytest.mark.parametrize(
    ("ours", "original"),
    [
        (
            "down_blocks.1.attentions.1.temporal_transformer_blocks.0.ff_in.net.2",
            "input_blocks.5.1.time_stack.0.ff_in.net.2",
        ),
        ("mid_block.resnets.1.temporal_res_block.time_emb_proj", "middle_block.2.time_stack.emb_layers.1"),
        ("mid_block.attentions.0.time_pos_embed.linear_2", "middle_block.1.time_pos_embed.2"),
        ("up_blocks.3.resnets.2.spatial_res_block.time_emb_proj", "output_blocks.11.0.emb_layers.1"),
        ("time_embedding.linear_1", None),
    ],
)
def test_comfyuis_names_for_stable_video_diffusion(ours, original):
    assert load_family(Recipe("svd-xt")).exporter.comfyui_layer(ours) == original


def test_an_extracted_adapter_is_the_nearest_and_says_what_it_keeps(tiny, train_here, tmp_path):
    run = train_here(recipe := tiny("language").replace(train="*_proj", steps=8, sample_share=0))
    base, tuned = (load_file(f"{folder}/model.safetensors") for folder in (recipe.model, run.model))
    kept = {}
    for rank in (1, 256):  # The second is more than any layer is wide.
        jobs.export(run.folder, str(folder := tmp_path / str(rank)), "last", "lora", rank, hardware.this_cpu())
        kept[rank] = read_record(Extraction, folder / Extraction.NAME)
        for layer, (down, up) in read_adapter(folder).factors.items():
            change = tuned[f"{layer}.weight"] - base[f"{layer}.weight"]
            least = torch.linalg.svdvals(change)[rank:].norm()
            assert len(down) == rank and (change - up @ down).norm() <= 1.001 * least + 1e-4 * change.norm()
    assert (kept[1].base_loss, kept[1].trained_loss) == pytest.approx((run.before["loss"], run.after["loss"]))
    assert 0 < kept[1].kept_gain < 0.95 and kept[256].kept_gain == pytest.approx(1, abs=1e-3)
    assert "It keeps 100.0% of the gain" in str(kept[256])


def test_merge_takes_an_adapter_from_peft_and_refuses_what_it_would_get_wrong(tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    recipe, folder = tiny("language"), tmp_path / "adapter"
    config = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, init_lora_weights=False, target_modules=["v_proj"])
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32), config)
    adapted.save_pretrained(folder)
    jobs.merge(recipe, str(folder), str(tmp_path / "merged"), "model")
    theirs = adapted.merge_and_unload().state_dict()
    for name, weight in load_file(tmp_path / "merged/model.safetensors").items():
        torch.testing.assert_close(weight, theirs[name].to(weight.dtype))

    def refused(message, recipe=recipe, path=folder, format="model"):
        with pytest.raises(InputError, match=message):
            jobs.merge(recipe, str(path), str(tmp_path / "wrong"), format)

    refused("has no linear layer .*v_proj of the adapter's size", recipe=tiny("ddpm"))
    refused("Use `format=lora`", format="delta")
    refused(f"needs the {PEFT_CONFIG}", path=shutil.copy(folder / PEFT_FILE, tmp_path))
    refused(f"holds no {PEFT_FILE}", path=tmp_path / "merged")
    (folder / PEFT_CONFIG).write_text(json.dumps({"r": 4, "alpha_pattern": {"v_proj": 8}}))
    refused("settings of their own")
    save_file(load_file(folder / PEFT_FILE) | {"lm_head.weight": torch.ones(1)}, folder / PEFT_FILE)
    refused("holds lm_head.weight, so it is no plain LoRA")
    assert not list(tmp_path.glob("*wrong*"))


def test_settings_that_would_do_nothing_are_refused(tiny, train_here, forecast_here):
    with pytest.raises(InputError, match="lora_alpha has no effect"):
        Recipe(lora_alpha=8)
    with pytest.raises(InputError, match=r"train=\*conv1` selects none"):
        forecast_here(tiny("whisper").replace(lora=2, train="decoder,*conv1")).estimate  # noqa: B018
    run = train_here(tiny("whisper").replace(**LORA, train="decoder"))
    assert run.recipe.encoders == "cache"
    for format, rank, message in (("lora", 4, "has the rank 2"), ("model", 2, "no effect"), ("trained", None, "lora")):
        with pytest.raises(InputError, match=message):
            jobs.export(run.folder, None, "last", format, rank)
