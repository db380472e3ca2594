"""LoRA against peft, and adapters as files: trained, extracted and merged."""

import json
import shutil
from pathlib import Path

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
from nbmem.runs.own_files import ADAPTER_CONFIG
from nbmem.training.adapter import round_stochastically
from nbmem.training.adapter_files import COMFYUI_FILE, DIFFUSERS_FILE, KOHYA_FILE, PEFT_FILE, read_adapter
from nbmem.training.loop import open_trainer
from nbmem.worker import jobs
from nbmem.worker.doctor import plain_plan

LORA = {"lora": 2, "lora_alpha": 6, "steps": 2, "sample_share": 0}


def with_fp32_base(recipe, folder):
    """Return the recipe on a copy of its base in fp32, into which an adapter merges without rounding."""
    for file in shutil.copytree(recipe.model, folder).rglob("*.safetensors"):
        tensors = load_file(file)
        save_file(tensors | {key: one.float() for key, one in tensors.items() if one.is_floating_point()}, file)
    return recipe.replace(model=folder)


@pytest.mark.parametrize("name", catalog.families())
def test_the_loss_and_its_gradients_are_pefts_and_the_merged_model_is_the_same(tiny, train_here, tmp_path, name):
    recipe = with_fp32_base(tiny(name), tmp_path / "base")
    run = train_here(recipe.replace(**LORA, lr=5e-3))
    family = load_family(recipe)
    examples = Dataset.read(run.recipe).preprocessed(family).validation[:1]
    folder, checkpoint = run.folder / "lora", run.folder / "saves/step-000002/weights.safetensors"

    def loss_and_gradients(saved, adapt=lambda model: None, **changes):
        plan, device = plain_plan(recipe, **changes), Device(hardware.this_cpu())
        with open_trainer(family, plan, device, examples, lambda *_: None, saved, trains=False) as trainer:
            adapt(trainer.model)
            trainer.model.eval()
            loss, _ = trainer.loss(trainer.batch(examples))
            loss.backward()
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
    merged = train_here(recipe.replace(model=run.model, steps=1, sample_share=0)).before["loss"]
    assert abs(merged - run.after["loss"]) < 0.01 * abs(run.before["loss"] - run.after["loss"])


def test_it_starts_as_the_base_model_in_fewer_bytes_and_resumes_exactly(tiny, train_here, tmp_path):
    recipe = tiny("language").replace(steps=4, sample_share=0, precision="fp16-mixed", ema=True)
    full = train_here(recipe)
    recipe = recipe.replace(lora=2)
    lora = train_here(recipe)
    assert lora.before["loss"] == pytest.approx(full.before["loss"], rel=1e-3) and lora.peak_bytes < full.peak_bytes
    assert 0.88 < lora.peak_bytes / lora.forecast_bytes < 1.03  # A batch may share more than the start that all do.
    stopped = train_here(recipe, tmp_path, should_stop=lambda: b'"step": 2' in (tmp_path / "events.jsonl").read_bytes())
    assert stopped.steps == 2 and train_here(recipe, tmp_path).losses == lora.losses
    resumed, undisturbed = (load_file(folder / "lora" / PEFT_FILE) for folder in (tmp_path, lora.folder))
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_change_of_a_tenth_of_a_step_on_average(dtype):
    base = torch.tensor([[1.0], [-1.0]]).repeat(1, 2**16)
    change = 0.1 * torch.finfo(dtype).eps * base
    rounded = round_stochastically(base + change, dtype, seed=0)
    assert torch.equal((base + change).to(dtype).float(), base)
    torch.testing.assert_close((rounded - base).mean(1), change.mean(1), rtol=0.05, atol=0)
    assert torch.equal(round_stochastically(rounded.float(), dtype, seed=1), rounded)


def test_a_small_change_survives_the_merge_into_a_bf16_base(tiny, train_here, tmp_path):
    file = shutil.copytree(tiny("language").model, tmp_path / "base") / "model.safetensors"
    base = {name: weight.bfloat16() for name, weight in load_file(file).items()}
    save_file(base, file)
    run = train_here(tiny("language").replace(model=file.parent, **LORA, lr=1e-5))
    adapter, merged = read_adapter(run.folder / "lora"), load_file(run.model / "model.safetensors")

    def kept_share(rounded):
        """Project the change of the rounded weights onto the adapter's exact change."""
        along = squared = 0
        for layer, (down, up) in adapter.factors.items():
            name, exact = f"{layer}.weight", adapter.scale * up @ down
            along += ((rounded(name, exact).float() - base[name]) * exact).sum()
            squared += exact.square().sum()
        return along / squared

    assert {weight.dtype for weight in merged.values()} == {torch.bfloat16}
    assert kept_share(lambda name, exact: (base[name] + exact).bfloat16()) < 0.5
    assert kept_share(lambda name, _: merged[name]) == pytest.approx(1, abs=0.05)


def logits_of(folder, adapter=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()(torch.arange(236, 261)[None]).logits


@pytest.mark.parametrize(
    "settings", [LORA, {"train": "*.c_*.weight", "steps": 2, "sample_share": 0}], ids=["lora", "full"]
)
def test_gpt2s_transposed_layers_train_extract_and_merge(tiny, train_here, tmp_path, settings):
    from transformers import AutoModelForCausalLM, GPT2Config

    base = shutil.copytree(tiny("language").model, tmp_path / "base")
    config = GPT2Config(vocab_size=261, n_embd=32, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    recipe = tiny("language").replace(model=base, lr=1e-2)
    run = train_here(recipe.replace(**settings))
    adapter = jobs.export(run.folder, str(tmp_path / "adapter"), "last", "lora")  # Of the full run, at its full rank.
    merged = jobs.merge(recipe, adapter, str(tmp_path / "merged"), "model")

    assert (logits_of(run.model) - logits_of(base)).abs().max() > 0.01
    torch.testing.assert_close(logits_of(base, adapter), logits_of(run.model), rtol=0, atol=1e-4)
    torch.testing.assert_close(logits_of(merged), logits_of(run.model), rtol=0, atol=1e-4)
    validated = train_here(recipe.replace(model=merged, steps=1, sample_share=0)).before["loss"]
    assert validated == pytest.approx(run.after["loss"], rel=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_trained_rows_of_tokens_reach_peft_and_the_merged_model(tiny, train_here, tmp_path, is_tied):
    from transformers import AutoConfig, AutoModelForCausalLM

    base = shutil.copytree(tiny("language").model, tmp_path / "base")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base, tie_word_embeddings=is_tied))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[257:] = layer.weight.data[257].clone()  # The template's tokens were never trained.
    model.save_pretrained(base)
    recipe = tiny("language").replace(model=base, lr=1e-2)
    run = train_here(recipe.replace(**LORA))
    merged = jobs.merge(recipe, str(run.folder / "lora"), str(tmp_path / "merged"), "model")

    logits = logits_of(run.model)
    assert read_adapter(run.folder / "lora").rows and not torch.allclose(logits[..., 257], logits[..., 258])
    torch.testing.assert_close(logits_of(base, run.folder / "lora"), logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(logits_of(merged), logits, rtol=0, atol=1e-4)
    validated = train_here(recipe.replace(model=merged, steps=1, sample_share=0)).before["loss"]
    assert validated == pytest.approx(run.after["loss"], rel=1e-4)


def test_a_merged_adapter_keeps_the_template_that_it_was_trained_on(tiny, train_here, tmp_path):
    base = shutil.copytree(tiny("language").model, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    run = train_here(tiny("language").replace(model=base, **LORA))
    merged = jobs.merge(Recipe(base), str(run.folder / "lora"), str(tmp_path / "merged"), "model")
    templates = {Path(one, "chat_template.jinja").read_text() for one in (run.model, run.folder / "lora", merged)}
    assert len(templates) == 1


def test_diffusers_makes_the_same_model_of_the_file_with_kohyas_names(tiny, train_here):
    from diffusers import StableDiffusionXLPipeline

    run = train_here(tiny("sdxl").replace(**LORA, lr=1e-2))
    fused = {}
    for name in (DIFFUSERS_FILE, KOHYA_FILE):
        pipeline = StableDiffusionXLPipeline.from_pretrained(run.recipe.model)
        pipeline.load_lora_weights(run.folder / "lora", weight_name=name)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        fused[name] = pipeline.unet.state_dict()
    assert all(key.startswith("lora_unet_") for key in load_file(run.folder / "lora" / KOHYA_FILE))
    torch.testing.assert_close(fused[KOHYA_FILE], fused[DIFFUSERS_FILE])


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
    recipe = tiny("language").replace(train="*_proj", steps=8, sample_share=0)
    run = train_here(recipe)
    base, tuned = (load_file(f"{folder}/model.safetensors") for folder in (recipe.model, run.model))
    kept = {}
    for rank in (1, 256):  # The second is more than any layer is wide.
        folder = tmp_path / str(rank)
        jobs.export(run.folder, str(folder), "last", "lora", rank, hardware.this_cpu())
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
    refused(f"needs the {ADAPTER_CONFIG}", path=shutil.copy(folder / PEFT_FILE, tmp_path))
    refused(f"holds no {PEFT_FILE}", path=tmp_path / "merged")
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": 4, "alpha_pattern": {"v_proj": 8}}))
    refused("settings of their own")
    save_file(load_file(folder / PEFT_FILE) | {"lm_head.weight": torch.ones(1)}, folder / PEFT_FILE)
    refused("holds lm_head.weight, so it is no plain LoRA")
    assert not list(tmp_path.glob("*wrong*"))


def test_settings_that_would_do_nothing_are_refused(tiny, train_here, forecast_here):
    with pytest.raises(InputError, match="`lora_alpha` has no effect"):
        Recipe(lora_alpha=8)
    with pytest.raises(InputError, match=r"train=\*conv1` selects none"):
        forecast_here(tiny("whisper").replace(lora=2, train="decoder,*conv1")).estimate  # noqa: B018
    run = train_here(tiny("whisper").replace(**LORA, train="decoder"))
    assert run.recipe.encoders == "cache"
    for format, rank, message in (("lora", 4, "has the rank 2"), ("model", 2, "no effect"), ("trained", None, "lora")):
        with pytest.raises(InputError, match=message):
            jobs.export(run.folder, None, "last", format, rank)
