"""Every setting of a run, each declared once.

The panel's widgets, the command line's flags and the YAML file are all made from these declarations.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from nbmem import data_sets
from nbmem import settings as parse
from nbmem.settings import Setting, Trait

T = TypeVar("T")
AUTO = ("auto",)
# Parts of the reasons that the planner gives for its choices.
_CHANGES = "This changes the numbers:"
_ROUNDED = f"fp32 weights do not fit. {_CHANGES} updates are rounded stochastically"
# The traits that memory-saving techniques share.
_TECHNIQUE = Trait.TRACED | Trait.PREPARE
_MAIN_TECHNIQUE = _TECHNIQUE | Trait.PLANNED | Trait.COMMON


class WithoutAuto:
    """Marks a recipe in which every `auto` is decided."""


class Auto(Generic[T]):
    """The type of a setting that is a T or "auto" in a `Recipe`, and always a T in a `Decided`. Only mypy uses it."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, recipe: WithoutAuto, owner: type) -> T: ...
        @overload
        def __get__(self, recipe: "RecipeFields", owner: type) -> T | Literal["auto"]: ...
        def __get__(self, recipe: object, owner: type) -> Any: ...


def _setting(
    default: Any, help: str, parser: Any = None, choices: tuple[str, ...] = (), *, traits: Trait, **more: Any
) -> Any:
    """Declare a field of `Recipe`. `traits` has no default, so that a new setting cannot forget them."""
    setting = Setting(default, help, parser, choices, traits=traits, **more)
    return field(default=default, hash=parser is not data_sets.parse, metadata={"setting": setting})


@dataclass(frozen=True, init=False, repr=False)
class RecipeFields:
    """The settings of a `Recipe`, in the order in which users see them."""

    model: str = _setting(
        "whisper-tiny",
        "One from the list, a name on the Hub (with @REVISION for one commit), a folder, a weight file or a run.",
        parse.text,
        traits=Trait.FROZEN | Trait.PATH,
        hint="A hub id, a folder or a file",
    )
    # The data is not frozen, because it may move. A resumed run checks that it holds the same examples.
    data: data_sets.DataSets | None = _setting(
        None,
        "A folder, a zip, a list file or a dataset on the Hub. Several are a list, or a mapping to their weights.",
        data_sets.parse,
        traits=Trait.DATA | Trait.PATH,
    )
    validation_data: str | None = _setting(
        None, "What to validate on. By default a small share of data.", parse.text, traits=Trait.DATA | Trait.PATH
    )
    encoding: str | None = _setting(
        None,
        "The encoding of text files that are not Unicode, such as gbk or cp1251. By default it is detected.",
        parse.encoding,
        traits=Trait.DATA,
    )
    columns: str | None = _setting(
        None,
        "What a table's columns hold, where their names do not say: frage=prompt, antwort=answer, notes=ignore.",
        parse.pairs,
        traits=Trait.DATA,
        hint="NAME=ROLE, ...",
    )
    max_skipped: float = _setting(
        0.2,
        "The largest share of the data that may be unusable. A run that would skip more is refused.",
        parse.share,
        traits=Trait.NONE,
    )
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    random_weights: bool = _setting(
        False, "Download no weights: try a run at full size, or train from scratch.", parse.boolean, traits=Trait.FROZEN
    )
    objective: str = _setting(
        "auto",
        "sft learns to give the answers. dpo learns to prefer a chosen answer to a rejected one, where rows have both.",
        choices=("auto", "sft", "dpo"),
        traits=Trait.FROZEN | Trait.TRACED,
    )
    replay: Auto[float] = _setting(
        "auto",
        "Against forgetting: the share of each batch that keeps the model close to its base on general inputs.",
        parse.share,
        AUTO,
        traits=Trait.FROZEN | Trait.TRACED,
        plain=0.0,
        hint="A share, such as 0.25, or 0 for none",
    )
    replay_data: str | None = _setting(
        None,
        "General text to replay, or for Whisper audio without transcripts. By default a language model writes its own.",
        parse.text,
        traits=Trait.DATA | Trait.PATH,
    )
    train: str = _setting(
        "all",
        "All of the model, a named part, its last blocks (last:N) or glob patterns. The rest is frozen.",
        parse.patterns,
        traits=_TECHNIQUE | Trait.FROZEN,
        label="What trains",
        hint="last:N, or glob patterns",
    )
    lora: int | None = _setting(
        None,
        "A rank, such as 16: train low-rank adapters on the selected layers, and not the layers themselves.",
        parse.rank,
        traits=Trait.TRACED | Trait.FROZEN | Trait.COMMON,
        label="LoRA rank",
        hint="None: full fine-tuning",
    )
    lora_alpha: float | None = _setting(
        None,
        "An adapter's output is multiplied by this, divided by the rank. By default it is the rank.",
        parse.positive,
        traits=Trait.FROZEN,
        label="LoRA alpha",
    )
    precision: str = _setting(
        "auto",
        "Fewer bits take less memory. Mixed computes in 16 and keeps the weights in 32, true keeps them in 16, "
        "and int12 in 12.",
        choices=("auto", "fp32", "fp16-mixed", "bf16-mixed", "fp16-true", "bf16-true", "int12"),
        traits=_MAIN_TECHNIQUE | Trait.FROZEN,
        plain="fp32",
        why={
            "fp32": "a CPU gains no speed from 16 bits",
            "fp16-mixed": f"the fastest on a GPU without bf16. {_CHANGES} products are in 16 bits",
            "bf16-mixed": f"the fastest here, with fp32's range. {_CHANGES} products are in 16 bits",
            "fp16-true": _ROUNDED,
            "bf16-true": _ROUNDED,
            "int12": f"16-bit weights would spill to the disk. {_CHANGES} they are rounded stochastically to 12 bits",
        },
    )
    frozen_precision: str = _setting(
        "auto",
        "Quantize the frozen layers of the repeated blocks. auto does so only to keep them off the disk.",
        choices=("auto", "off", "nf4", "int8"),
        traits=_TECHNIQUE | Trait.FROZEN,
        plain="off",
        why={"int8": f"16-bit weights would spill to the disk. {_CHANGES} frozen weights are rounded to 8 bits"},
    )
    fp32_layers: str | None = _setting(
        None,
        "Glob patterns of layers that overflow 16 bits.",
        parse.patterns,
        traits=_TECHNIQUE | Trait.FROZEN,
        label="fp32 layers",
    )
    optimizer: str = _setting(
        "auto",
        "The rule that updates the weights. AdamW keeps 8 bytes a parameter, 8-bit AdamW 2, Adafactor almost none.",
        choices=("auto", "adamw", "adamw-8bit", "adafactor"),
        traits=_MAIN_TECHNIQUE | Trait.FROZEN,
        plain="adamw",
        why={
            "adamw": "its 8 bytes a parameter fit",
            "adamw-8bit": f"AdamW does not fit the GPU or the checkpoints. {_CHANGES} its moments are in 8 bits",
            "adafactor": f"even 8-bit AdamW does not fit. {_CHANGES} it is another update rule",
        },
    )
    step_in_backward: Auto[bool] = _setting(
        "auto",
        "Update each tensor as its gradient appears, so all gradients never exist at once.",
        parse.boolean,
        AUTO,
        traits=_MAIN_TECHNIQUE,
        plain=False,
        why={False: "there is room to keep every gradient", True: "the room that gradients would take is needed"},
    )
    clipping: str = _setting(
        "auto",
        "Clip gradients by their joint norm, by the previous step's, or each by its own.",
        choices=("auto", "off", "global", "previous", "per-tensor"),
        traits=Trait.PLANNED | Trait.FROZEN | Trait.PREPARE,
        plain="global",
        why={
            "global": "every gradient is at hand, so the exact norm is known",
            "previous": f"this step's norm is not known in time. {_CHANGES} it clips by the last step's",
        },
    )
    max_grad_norm: Auto[float] = _setting(
        "auto",
        "The norm that gradients are clipped to.",
        parse.positive,
        AUTO,
        traits=Trait.FROZEN | Trait.PREPARE,
        plain=1.0,
    )
    checkpointing: Auto[str | float] = _setting(
        "auto",
        "Gradient checkpointing saves memory by computing twice: in all blocks, a share, or inside them too (deep).",
        parse.share,
        ("auto", "off", "blocks", "deep"),
        traits=_MAIN_TECHNIQUE,
        plain="off",
        label="Gradient checkpointing",
        hint="A share, such as 0.5",
        why={
            "off": "the activations fit, so nothing is computed twice",
            "blocks": "every block needs gradient checkpointing, or the model's config asks for it",
            "deep": "checkpointing every block is not enough",
        },
    )
    batch_size: Auto[int] = _setting(
        "auto",
        "Examples per update, over all ranks.",
        parse.count,
        AUTO,
        traits=Trait.FROZEN | Trait.TRACED | Trait.COMMON,
        plain=1,
    )
    micro_batch_size: Auto[int] = _setting(
        "auto",
        "Examples that pass through the model at once. Gradient accumulation makes up the batch.",
        parse.count,
        AUTO,
        traits=Trait.PLANNED | Trait.TRACED | Trait.COMMON,
        label="Micro-batch",
    )
    encoders: str = _setting(
        "auto",
        "cache runs each frozen encoder once over the data, then frees it.",
        choices=("auto", "cache", "resident"),
        traits=Trait.PLANNED | Trait.TRACED,
        plain="resident",
        why={
            "cache": "frozen encoders run once over the data, and leave memory",
            "resident": "no encoder is frozen, or its outputs would fill the disk or the time",
        },
    )
    offload: str = _setting(
        "auto",
        "The slowest tier allowed. Only what exceeds the budget leaves the GPU.",
        choices=("auto", "off", "cpu", "disk"),
        traits=_MAIN_TECHNIQUE & ~Trait.TRACED,  # A dry run depends on how much is offloaded, not on where.
        plain="off",
        why={"off": "nothing has to leave the GPU"},
    )
    steps: Auto[int] = _setting(
        "auto",
        "How many updates. The default grows with the data.",
        parse.count,
        AUTO,
        traits=Trait.COMMON,
        plain=1000,
    )
    epochs: float | None = _setting(
        None, "How often training goes through the data, in place of steps.", parse.positive, traits=Trait.NONE
    )
    max_hours: float | None = _setting(
        None,
        "A limit on the time. If the run would take longer, it is shortened so that it ends within it, exported.",
        parse.hours,
        traits=Trait.COMMON,
        label="Time limit",
        hint="such as 3 h, or 45 min",
    )
    session_hours: float | None = _setting(
        None,
        "Pause within this time, with a checkpoint, and keep the run's whole length. Starting it again goes on.",
        parse.hours,
        traits=Trait.COMMON,
        label="Pause after",
        hint="such as 3.5 h",
    )
    patience: int | None = _setting(
        None,
        "Stop after so many validations in a row without a lower loss. The result is then the best checkpoint.",
        parse.count,
        traits=Trait.NONE,
    )
    lr: Auto[float] = _setting(
        "auto",
        "The learning rate at the end of warm-up.",
        parse.positive,
        AUTO,
        traits=Trait.FROZEN | Trait.PREPARE | Trait.COMMON,
        plain=1e-5,
        label="Learning rate",
    )
    warmup_steps: Auto[int] = _setting(
        "auto", "Steps over which the learning rate rises.", parse.whole, AUTO, traits=Trait.FROZEN, plain=0
    )
    schedule: str = _setting(
        "linear",
        "How the learning rate falls after warm-up.",
        choices=("linear", "cosine", "constant"),
        traits=Trait.FROZEN,
    )
    weight_decay: float = _setting(
        0.0, "Decoupled weight decay, on matrices only.", parse.non_negative, traits=Trait.FROZEN | Trait.PREPARE
    )
    ema: bool = _setting(
        False,
        "Export a moving average of the weights, which is kept in host RAM.",
        parse.boolean,
        traits=Trait.FROZEN,
        label="EMA",
    )
    seed: int = _setting(
        0, "Fixes the order of the data and all noise.", parse.whole, traits=Trait.FROZEN | Trait.PREPARE
    )
    save_every: Auto[int] = _setting(
        "auto", "Steps between checkpoints.", parse.count, AUTO, traits=Trait.NONE, plain=1000
    )
    eval_every: Auto[int] = _setting(
        "auto", "Steps between validations.", parse.count, AUTO, traits=Trait.NONE, plain=1000
    )
    sample_share: float = _setting(
        0.1,
        "The most of the run's time that samples and error rates in mid-run may take.",
        parse.share,
        traits=Trait.NONE,
    )
    gpu_memory: str | None = _setting(
        None,
        "A budget for GPU memory, such as 6GiB. It is enforced.",
        parse.size,
        traits=Trait.NONE,
        label="GPU memory",
    )
    host_memory: str | None = _setting(
        None, "A budget for the run's host RAM. It is enforced.", parse.size, traits=Trait.NONE
    )
    gpus: int = _setting(
        1,
        "How many GPUs train together. Without any, so many CPU processes.",
        parse.count,
        traits=Trait.TRACED | Trait.COMMON,
        label="GPUs",
    )
    engine: str = _setting(
        "auto",
        "ddp keeps the whole model on each GPU. fsdp and DeepSpeed's zero stages share it out.",
        choices=("auto", "ddp", "fsdp", "zero1", "zero2", "zero3"),
        traits=Trait.PLANNED | Trait.TRACED | Trait.COMMON,
        plain="ddp",
        why={
            "ddp": "each GPU holds the whole model, so only gradients travel",
            "fsdp": "sharing the model out is faster than what else would make room",
        },
    )
    deepspeed_config: str | None = _setting(
        None, "A JSON file of your own for DeepSpeed.", parse.text, traits=Trait.PATH, label="DeepSpeed config"
    )
    backup: str | None = _setting(
        None,
        "Keeps a copy of the run: a folder, such as one on Google Drive, hf://OWNER/NAME on the Hub, or off for none.",
        parse.text,
        ("off",),
        traits=Trait.PATH | Trait.COMMON,
    )
    tracker: str = _setting(
        "off",
        "Also log to TensorBoard, or to Weights & Biases.",
        choices=("off", "tensorboard", "wandb"),
        traits=Trait.NONE,
    )
