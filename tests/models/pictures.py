"""What the tests of the picture and video families share."""

import contextlib
import json
import shutil

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.diffusion.tiny import gradient_picture
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training.loop import open_trainer, with_variants

PLAIN = {"optimizer": "adamw", "checkpointing": "off", "step_in_backward": False, "clipping": "off", "offload": "off"}


def with_options(recipe, **options):
    return recipe.replace(options=recipe.options | options)


@contextlib.contextmanager
def opened(recipe, family=None, device=None, precision="fp32", encoders="resident", cached=()):
    """Hold the tiny model in memory as a run does, and give its trainer and its examples.

    The cache gets the first example, the prior, the default prompt and those in `cached`.
    """
    family = family or load_family(recipe)
    data = Dataset.read(recipe)
    examples = data.training + data.validation
    family.task.setup(examples)
    plan = Plan(recipe.replace(precision=precision, encoders=encoders, micro_batch_size=1, **PLAIN))
    prior = [example for example in examples if example.is_prior]
    met = with_variants(family, examples[:1] + list(cached) + prior + family.sampler.requests([], examples))
    with open_trainer(family, plan, device or Device(hardware.this_cpu()), met, lambda *_: None) as trainer:
        yield trainer, examples


def stock_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder).to(torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def overfit(recipe, train_here):
    """Train, and return the stock pipeline before and after, and the only arguments that the export names."""
    run = train_here(recipe.replace(validation_data=recipe.data, eval_every=recipe.steps, sample_share=0))
    return stock_pipeline(recipe.model), stock_pipeline(run.model), call_of(run)


def call_of(run):
    return json.loads((run.model / "pipeline_call.json").read_text())


def set_up(recipe, from_data=None):
    """Return the recipe's family as a run has it before its first step. A stored run passes its `from_data`."""
    family = load_family(recipe)
    family.task.from_data = from_data
    family.task.setup(Dataset.read(recipe).training)
    return family


def notices(recipe):
    return " ".join(Dataset.read(recipe).preprocessed(load_family(recipe)).notices)


def edited(recipe, folder, changes):
    """Return the recipe with a copy of its model, some of whose JSON files are changed."""
    model = shutil.copytree(recipe.model, folder / "model")
    for name, change in changes.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | change))
    return recipe.replace(model=model)


def captioned(folder, *captions, size=(48, 48)):
    folder.mkdir(parents=True, exist_ok=True)
    for index, caption in enumerate(captions):
        gradient_picture(index, *size).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption, encoding="utf-8")
    return folder


def calls_of(module):
    """Return a list that fills with the arguments of each call."""
    calls = []
    module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    return calls


def relative_error(value, truth):
    return float((value.float() - truth).norm() / truth.norm())


def assert_same_picture(ours, theirs):
    assert np.abs(np.asarray(ours, int) - np.asarray(theirs, int)).max() <= 1


def enlarged(recipe, folder, component, factors):
    """Return the recipe with some layers of its model scaled up. Their weights stay within fp16's range."""
    model = shutil.copytree(recipe.model, folder / "model")
    for file in (model / component).glob("*.safetensors"):
        tensors = load_file(file)
        for part, factor in factors.items():
            tensors = {key: tensor * factor if part in key else tensor for key, tensor in tensors.items()}
        save_file(tensors, file, {"format": "pt"})
    return recipe.replace(model=model)
