"""Declares the options that diffusion families share, and groups their values for the parts that read them.

Nothing here imports torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from nbmem import settings as parse
from nbmem.errors import InputError
from nbmem.settings import Setting, Trait

CLIP_TRAITS = Trait.FROZEN | Trait.DATA | Trait.COMMON  # Of the options that say how videos are cut into clips.
MIN_SNR = Setting(
    None, "Weigh nearly clean pictures less, by the min-SNR rule with this gamma, such as 5.", parse.positive
)


def count_up_to(limit: int) -> Callable[[Any], int]:
    """Return a parser of whole numbers from 1 to `limit`."""

    def read(value: Any) -> int:
        count = parse.count(value)
        if count > limit:
            raise ValueError(f"a whole number from 1 to {limit}")
        return count

    return read


def diffusion_options(resolution: str) -> dict[str, Setting]:
    """Return the options of every family that trains on latents."""
    size_help = "The size to train at: 768, or 576x1024 as height x width."
    buckets_help = "Keep each example's shape, and do not enlarge small ones. Off crops all to `resolution`."
    return {
        "resolution": Setting(resolution, size_help, parse.resolution, traits=Trait.FROZEN | Trait.COMMON),
        "buckets": Setting(True, buckets_help, parse.boolean),
        "sample_steps": Setting(
            "auto", "Denoising steps for each sample.", count_up_to(500), ("auto",), traits=Trait.NONE
        ),
        "sample_guidance": Setting(
            "auto", "The guidance scale of samples.", parse.non_negative, ("auto",), traits=Trait.NONE
        ),
    }


def picture_options(resolution: str, caption_dropout: float) -> dict[str, Setting]:
    """Return the options of every family that learns from captions."""

    def data_option(help: str, more: Trait = Trait.NONE) -> Setting:
        return Setting(None, help, parse.text, traits=Trait.FROZEN | Trait.DATA | more)

    return {
        "prompt": data_option("One caption for every picture, in place of their own.", Trait.COMMON),
        "sample_prompts": Setting(
            (), "What to draw before, during and after training, one a line.", parse.texts, traits=Trait.COMMON
        ),
        **diffusion_options(resolution),
        "caption_dropout": Setting(caption_dropout, "How often a picture is trained with no caption.", parse.share),
        "shuffle_tags": Setting(
            False, "Shuffle a caption's parts between commas. Text encoders then stay in memory.", parse.boolean
        ),
        "keep_tags": Setting(0, "How many of the first tags stay in their place.", parse.whole),
        "noise_offset": Setting(
            0.0, "Noise for whole channels, such as 0.05, which teaches dark and bright pictures.", parse.non_negative
        ),
        "sample_seeds": Setting(
            1,
            "How many pictures are drawn for each prompt, each from noise of its own.",
            count_up_to(16),
            traits=Trait.NONE,
        ),
        "trigger": data_option("The word that stands for [trigger] in captions, and is put before those without it."),
        "caption_lines": Setting(
            "auto",
            "Whether a caption file's lines are one caption or alternatives. auto tells from how they end and begin.",
            choices=("auto", "one", "alternatives"),
            traits=Trait.FROZEN | Trait.DATA,
        ),
        "prior_data": data_option("Pictures of your subject's class, so that the model keeps it.", Trait.PATH),
        "prior_prompt": data_option("One caption for every picture in `prior_data`."),
    }


def flow_options(resolution: str, caption_dropout: float, shift: float) -> dict[str, Setting]:
    """Return the options of every family that learns from captions by flow matching."""
    timestep_shift = Setting(shift, "Above 1, more of the training is at high noise.", parse.positive)
    return picture_options(resolution, caption_dropout) | {"timestep_shift": timestep_shift}


def text_tokens_option(most: int) -> Setting:
    """Return the `text_tokens` option of a model whose pipeline takes up to `most` tokens."""
    help = "The length that captions are padded to. auto is the model's own, or more if a caption needs it."
    return Setting("auto", help, count_up_to(most), ("auto",))


def check_picture_options(options: Mapping[str, Any]) -> None:
    """Raise if an option would have no effect beside the others."""
    if options["keep_tags"] and not options["shuffle_tags"]:
        raise InputError(
            "`keep_tags` has no effect without `shuffle_tags`. Set that, or remove `keep_tags`.", setting="shuffle_tags"
        )


def unless_auto(value: Any, automatic: Any) -> Any:
    """Return an option's value, or `automatic` if it is `auto`."""
    return automatic if value == "auto" else value


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options that a task reads. Those that a family lacks keep these defaults, which change nothing."""

    resolution: str
    buckets: bool
    noise_offset: float = 0.0
    min_snr: float | None = None
    timestep_shift: float = 1.0
    caption_dropout: float = 0.0
    shuffle_tags: bool = False
    keep_tags: int = 0

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        return cls(**{field.name: options[field.name] for field in fields(cls) if field.name in options})


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The options that a sampler reads, with every `auto` replaced by the model's default."""

    steps: int
    guidance: float
    classifier_free: bool = True  # Whether guidance takes a second forward pass, or is an input of the network.
    seeds: int = 1
    prompts: tuple[str, ...] = ()
    prompt: str | None = None  # The one caption of all the training pictures, if they have one.
    trigger: str | None = None

    @classmethod
    def read(cls, options: Mapping[str, Any], *, steps: int, guidance: float, classifier_free: bool = True) -> Self:
        """Read a family's options. `steps` and `guidance` are what `auto` means for its model."""
        return cls(
            steps=unless_auto(options["sample_steps"], steps),
            guidance=unless_auto(options["sample_guidance"], guidance),
            classifier_free=classifier_free,
            seeds=options.get("sample_seeds", 1),
            prompts=options.get("sample_prompts", ()),
            prompt=options.get("prompt"),
            trigger=options.get("trigger"),
        )

    @property
    def is_guided(self) -> bool:
        """Whether each step takes an unconditional pass too. As in diffusers, a scale of 1 or less turns that off."""
        return self.classifier_free and self.guidance > 1
