"""The picture and video families train on what the user meant, and stored runs go on as they began."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nbmem import InputError, Recipe
from nbmem.data.pictures import Picture, Video
from nbmem.data.video import write_video
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from tests.models.pictures import call_of, captioned, notices, opened, set_up, stock_pipeline, with_options

OF_A_RELEASE = {"height": 48, "width": 48}  # All the `from_data` that such a run has.


@pytest.mark.parametrize(
    ("trigger", "caption", "expected"),
    [
        ("sks", "two masks", "sks two masks"),
        ("sks", "a dog, sks, outdoors", "a dog, sks, outdoors"),
        ("sks", "一只sks狗", "一只sks狗"),
        ("кот", "котёл", "кот котёл"),
        ("小明", "这是小明的照片", "这是小明的照片"),
        ("c++", "a c++ logo", "a c++ logo"),
        ("sks", "[trigger]s at play", "skss at play"),
    ],
)
def test_a_trigger_is_a_word(tmp_path, trigger, caption, expected):
    data = Dataset.read(Recipe("sd-1.5", data=captioned(tmp_path, caption), options={"trigger": trigger}))
    assert [example.text for example in data.training] == [expected]


# Captions. To the tiny tokenizers, each letter is a token.


@pytest.mark.parametrize(
    ("name", "letters", "recorded", "positions"),
    [
        ("sd", 75, 75, 77),
        ("sd", 76, 150, 154),
        ("sdxl", 400, 450, 462),
        ("klein", 20, 512, 512),
        ("klein", 600, 640, 640),
        ("wan", 600, 640, 640),
        ("zimage", 600, 640, 608),
    ],
)
def test_captions_get_the_length_that_they_need_in_the_forecast_and_in_the_run(
    tiny, tmp_path, name, letters, recorded, positions
):
    caption = "a" * (letters - 1) + "z"
    options = {option: value for option, value in tiny(name).options.items() if option != "text_tokens"}
    recipe = tiny(name).replace(data=captioned(tmp_path, caption), options=options)
    examples = Dataset.read(recipe).training
    forecast = load_family(recipe).task.encoders()[-1].largest_inputs(examples)
    task = set_up(recipe).task
    ids = task.main_encoder.tokens(caption)["input_ids"]
    assert len(forecast["input_ids"]) == len(ids) == positions
    assert "z" in task.main_encoder.tokenizer.decode(ids)
    assert task.from_data["caption_tokens"] == recorded == task.pipeline_call().get("max_sequence_length", recorded)


def test_a_forecast_estimates_a_captions_length_without_a_download():
    def positions(model, words):
        encoder = load_family(Recipe(model, random_weights=True)).task.encoders()[-1]
        return len(encoder.largest_inputs([Picture("a.png", "a tower " * (words // 2))])["input_ids"])

    assert (positions("sdxl", 60), positions("sdxl", 100)) == (77, 154)
    assert [positions("flux.1-schnell", words) for words in (200, 300, 900)] == [256, 320, 512]


def test_a_prompt_or_a_validation_caption_longer_than_any_training_caption_is_whole(tiny):
    short, long = Picture("", "red"), Picture("", "a" * 80)
    with opened(tiny("sdxl")) as (trainer, _), trainer.evaluating():
        assert trainer.family.task.validation_batches([short, long], 2) == [[short], [long]]
        assert trainer.batch([long])["more_states"].shape[1] == 154
        ending_otherwise = Picture("", "a" * 79 + "z")
        drawn = [trainer.family.sampler.draw(trainer, prompt, seed=0) for prompt in (long, ending_otherwise)]
    assert not np.array_equal(*drawn)


def test_captions_that_the_model_cannot_read_are_refused_unless_the_run_has_begun(tiny, tmp_path):
    recipe = tiny("flux").replace(data=captioned(tmp_path, "一只猫", "两只狗 sks"))
    recipe = recipe.replace(validation_data=recipe.data)
    with pytest.raises(InputError, match="T5 cannot read most of the captions") as refusal:
        set_up(recipe)
    assert refusal.value.setting == "prompt"
    assert set_up(recipe, OF_A_RELEASE).task.from_data["caption_tokens"] is None


# Sizes.


@pytest.mark.parametrize(
    ("picture", "bucket"),
    [
        ((4000, 4000), (1024, 1024)),
        ((1000, 1000), (1024, 1024)),
        ((768, 768), (768, 768)),
        ((768, 1024), (768, 1024)),
        ((512, 512), (512, 512)),
        ((300, 300), (256, 256)),
        ((400, 4000), (416, 960)),
    ],
)
def test_a_picture_gets_the_largest_bucket_that_it_fills(picture, bucket):
    height, width = picture
    assert load_family(Recipe("sdxl")).task.size_of(Picture("a.png", height=height, width=width)) == bucket


def test_small_pictures_train_and_are_exported_at_their_own_size(tiny, train_here):
    recipe = with_options(tiny("sd"), resolution=96).replace(steps=1, sample_share=0)
    run = train_here(recipe)
    assert call_of(run) == {"height": 48, "width": 48}
    assert "enlarged" not in notices(recipe)
    assert json.loads((run.folder / "plan.json").read_text())["from_data"]["shrinks_buckets"]


def test_a_small_picture_is_brought_to_life_at_the_full_resolution():
    task = load_family(Recipe("svd-xt")).task
    assert task.size_of(Picture("a.png", height=288, width=512)) == (576, 1024)
    assert task.size_of(Video("a.mp4", height=320, width=576)) == (320, 576)


# Wan's stride.


def test_wans_stride_follows_each_videos_rate(tiny, tmp_path):
    """Each frame's brightness is 4 times its number."""
    for name, fps, count in (("even", 16, 9), ("fast", 30, 17), ("faster", 60, 33), ("short", 30, 9)):
        frames = np.broadcast_to(4 * np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 32, 48, 3))
        write_video(str(tmp_path / f"{name}.mp4"), np.ascontiguousarray(frames), fps)
    recipe = with_options(tiny("wan"), frames=9, prompt="grey").replace(data=tmp_path, validation_data=tmp_path)
    task = set_up(recipe).task
    clips = Dataset.read(recipe).training
    numbers = [(task.pixels(clip).float().mean((1, 2, 3)) / 4).round().tolist() for clip in clips]
    assert numbers == [list(range(9)), list(range(0, 17, 2)), list(range(0, 33, 4)), list(range(0, 9, 2))]
    assert [task.latent_shape(clip)[1] for clip in clips] == [3, 3, 3, 2]
    assert "another speed" not in notices(recipe)
    assert "another speed" in notices(with_options(recipe, frame_stride=1))


# Runs that a release stored.


FULL_SIZES = ((96, 96), (80, 112), (64, 112), (64, 144), (112, 80), (112, 64), (144, 64))


@pytest.mark.parametrize(
    ("name", "options", "cache_keys"),
    [
        ("sd", {"resolution": 96}, [FULL_SIZES, (77,)]),
        ("zimage", {"resolution": 96}, [FULL_SIZES, (512,)]),
        ("wan", {"resolution": 96, "text_tokens": None}, [(*FULL_SIZES, 5, 1), (512,)]),
    ],
)
def test_a_stored_run_keeps_its_sizes_its_caption_length_and_its_caches(tiny, name, options, cache_keys):
    """The keys are those that the release made."""
    recipe = with_options(tiny(name), **options)
    task = set_up(recipe, OF_A_RELEASE).task
    assert [encoder.settings for encoder in task.encoders()] == cache_keys
    assert task.size_of(Picture("a.png", height=48, width=48)) == (96, 96)
    assert task.main_encoder.cuts("a" * 600)

    again = set_up(recipe, json.loads(json.dumps(task.from_data))).task
    assert [encoder.settings for encoder in again.encoders()] == cache_keys
    new_keys = [encoder.settings for encoder in set_up(recipe).task.encoders()]
    assert all(new != old for new, old in zip(new_keys, cache_keys, strict=True))


# Models and exports.


def test_z_image_turbo_samples_as_it_was_distilled(tiny, tmp_path):
    turbo = shutil.copytree(tiny("zimage").model, tmp_path / "Z-Image-Turbo")
    assert load_family(Recipe(turbo)).sampler.passes_per_sample == 9
    assert load_family(Recipe(tiny("zimage").model)).sampler.passes_per_sample == 2 * 28


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("sd", "down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"),
        ("sdxl", "input_blocks_3_1_transformer_blocks_0_attn1_to_q"),
        ("flux", "double_blocks_0_img_attn_qkv"),
        ("klein", "single_blocks_0_linear1"),
        ("zimage", "layers_0_attention_to_q"),
        ("wan", "blocks_0_self_attn_q"),
    ],
)
def test_an_adapter_has_kohyas_names(tiny, train_here, name, layer):
    run = train_here(tiny(name).replace(lora=2, steps=1, sample_share=0))
    tensors = load_file(run.folder / "lora/kohya.safetensors")
    assert tensors[f"lora_unet_{layer}.lora_up.weight"].any()
    if name not in ("sd", "sdxl"):
        return
    # diffusers' reader of such files finds every layer, and merges it to what the run exported.
    stock = stock_pipeline(tiny(name).model)
    stock.load_lora_weights(run.folder / "lora", weight_name="kohya.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    torch.testing.assert_close(stock.unet.state_dict(), stock_pipeline(run.model).unet.state_dict(), rtol=0, atol=1e-6)
