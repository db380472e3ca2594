import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, UNet2DModel
from torch import nn
from transformers import AutoModelForSeq2SeqLM, BartConfig, BartModel, T5Config, T5ForConditionalGeneration

import nbmem
from nbmem.units import MIB

WIDTH = 1024
LAYER_BYTES = 4 * WIDTH * WIDTH


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
def test_the_usual_loop_with_a_grad_scaler_takes_its_steps(fused):
    with nbmem.dry_run("t4") as memory:
        model = nn.Linear(WIDTH, WIDTH, bias=False).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler()
        for _ in range(2):
            with torch.autocast("cuda"):
                output = model(torch.ones(2, WIDTH, device="cuda"))
                assert torch.is_autocast_enabled(output.device.type)
                assert output.dtype == torch.get_autocast_dtype("cuda") == torch.float16
            scaler.scale(output.float().sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.is_enabled()
    assert memory.breakdown["optimizer"] == pytest.approx(2 * LAYER_BYTES, rel=0.01)


def test_a_grad_scaler_refuses_fp16_weights_as_on_a_card():
    with nbmem.dry_run("t4"), pytest.raises(ValueError, match="unscale FP16"):
        model, scaler = nn.Linear(8, 8).half(), torch.amp.GradScaler()
        scaler.scale(model(torch.ones(8).half()).sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters()))


def test_no_layer_is_dropped_and_no_loss_is_nan():
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_layerdrop": 0.5,
        "decoder_layerdrop": 0.5,
    }
    with nbmem.dry_run("t4"):
        model = BartModel(BartConfig(**sizes)).train()
        loss = model(torch.ones(1, 8, dtype=torch.long)).last_hidden_state.sum()
        assert not torch.isnan(loss) and not loss.isinf().any() and torch.isfinite(loss)
        loss.backward()
    assert all(
        weight.grad is not None for side in (model.encoder, model.decoder) for weight in side.layers.parameters()
    )


def test_weights_that_were_narrowed_before_use_never_count_as_fp32():
    with nbmem.dry_run("t4") as memory:
        model = nn.Linear(WIDTH, WIDTH, bias=False)
        model.scale = nn.Parameter(torch.Tensor([1]))  # This constructor ignores the default device.
        assert model.scale.is_meta
        model.to("cuda", torch.float16)(torch.ones(WIDTH).half())
    assert memory.peak_bytes == pytest.approx(LAYER_BYTES / 2, rel=0.01)


def test_a_real_model_keeps_its_weights():
    model = nn.Sequential(nn.Linear(4, 4))
    with nbmem.dry_run("t4"), pytest.raises(nbmem.InputError, match="built outside"):
        model.cuda()
    assert not model[0].weight.is_meta


def test_a_script_that_falls_back_to_the_cpu_is_told_where_to_go():
    with nbmem.dry_run("t4"), pytest.raises(nbmem.InputError, match=r"memory\.device"):
        nn.Linear(4, 4).to("cpu")


def described(model):
    return model.training, {name: (weight.shape, weight.dtype) for name, weight in model.named_parameters()}


def t5():
    return T5ForConditionalGeneration(T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1)).bfloat16()


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    return UNet2DModel(block_out_channels=[32], add_attention=False, **blocks)


@pytest.mark.parametrize(
    ("build", "loader", "options"),
    [
        (t5, AutoModelForSeq2SeqLM, {"dtype": torch.float16, "attn_implementation": "eager"}),
        (t5, T5ForConditionalGeneration, {"use_cache": False}),
        (unet, UNet2DModel, {"torch_dtype": torch.float16, "use_safetensors": True}),
    ],
)
def test_from_pretrained_needs_only_the_config(build, loader, options, tmp_path):
    build().save_pretrained(tmp_path / "part")
    real = loader.from_pretrained(tmp_path, subfolder="part", **options)
    next(tmp_path.glob("part/*.safetensors")).unlink()
    with nbmem.dry_run("t4") as memory:
        model = loader.from_pretrained(tmp_path, subfolder="part", device_map="auto", **options)
    assert described(model) == described(real) and all(weight.is_meta for weight in model.parameters())
    for setting in ("use_cache", "_attn_implementation"):
        assert getattr(model.config, setting, None) == getattr(real.config, setting, None)
    assert memory.peak_bytes
    with pytest.raises(OSError):
        loader.from_pretrained(tmp_path, subfolder="part")


@pytest.mark.parametrize(
    ("loader", "options", "fix"),
    [
        (DDPMPipeline, {}, "subfolder"),
        (UNet2DModel, {"quantization_config": {"load_in_4bit": True}}, "frozen_precision"),
        (T5ForConditionalGeneration, {"device_map": {"encoder": "cpu"}}, "Leave out `device_map`"),
    ],
)
def test_loading_that_cannot_run_dry_names_the_fix(loader, options, fix, tmp_path):
    with nbmem.dry_run("t4"), pytest.raises(nbmem.InputError, match=fix):
        loader.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    ("work", "copies"),
    [(lambda rows: F.linear(rows[:, :8], torch.ones(WIDTH, 8)), 1), (lambda rows: rows.softmax(-1), 2)],
)
def test_the_scratch_of_cuda_kernels_is_counted(work, copies):
    """Beside the input and the output: a readable copy of the sum's gradient, or softmax's product and its result."""
    with nbmem.dry_run("t4") as memory:
        rows = torch.ones(WIDTH, 8 if copies == 1 else WIDTH, requires_grad=True)
        output = work(rows)
        output.sum().backward()
    assert memory.peak_bytes == pytest.approx(rows.nbytes + (1 + copies) * output.nbytes, abs=MIB / 4)
