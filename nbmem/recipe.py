"""Every setting of a run, each declared once. The widgets, the command line and the YAML file are views of this."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import yaml

from nbmem import settings as parse
from nbmem.errors import InputError, suggest
from nbmem.hardware import Hardware
from nbmem.settings import Setting, Trait

T = TypeVar("T")
FORMAT_VERSION = 1
AUTO = ("auto",)
_CHANGES = "This changes the numbers:"
_ROUNDED = f"fp32 weights do not fit. {_CHANGES} updates are rounded stochastically"
_TECHNIQUE = Trait.TRACED | Trait.PREPARE
_MAIN_TECHNIQUE = _TECHNIQUE | Trait.PLANNED | Trait.COMMON


class Auto(Generic[T]):
    """Annotates a setting that may be `auto` in a `Recipe`, and is exactly a T once that is `Decided`."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, recipe: "Decided", owner: type) -> T: ...
        @overload
        def __get__(self, recipe: "Recipe", owner: type) -> T | Literal["auto"]: ...
        def __get__(self, recipe: "Recipe", owner: type) -> Any: ...


def _setting(
    default: Any, help: str, parser: Any = None, choices: tuple[str, ...] = (), *, traits: Trait, **more: Any
) -> Any:
    """`traits` has no default, so that none is forgotten in silence."""
    return field(default=default, metadata={"setting": Setting(default, help, parser, choices, traits=traits, **more)})


@dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """What to train, on what, and how. `auto` is nbmem's to decide; any other value is never changed."""

    model: str = _setting(
        "whisper-tiny",
        "One from the list, a name on the Hub, a folder or a weight file.",
        parse.text,
        traits=Trait.FROZEN | Trait.PATH,
        hint="A hub id, a folder or a file",
    )
    # The data is not frozen, because it may move. A resumed run checks that it holds the same examples.
    data: str | None = _setting(
        None,
        "A folder, a zip, a list file or the name of a dataset on the Hub.",
        parse.text,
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
        False, "Download no weights: rehearse at full size, or train from scratch.", parse.boolean, traits=Trait.FROZEN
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
        "Quantize the frozen layers of the repeated blocks.",
        choices=("auto", "nf4", "int8"),
        traits=_TECHNIQUE | Trait.FROZEN,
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
        "The slowest tier allowed. Only what exceeds the budget leaves the device.",
        choices=("auto", "off", "cpu", "disk"),
        traits=_MAIN_TECHNIQUE & ~Trait.TRACED,  # A trace depends on how much leaves, and not on where to.
        plain="off",
        why={"off": "nothing has to leave the device"},
    )
    steps: Auto[int] = _setting(
        "auto",
        "How many updates. The default grows with the data.",
        parse.count,
        AUTO,
        traits=Trait.COMMON,
        plain=1000,
    )
    epochs: float | None = _setting(None, "Passes over the data, in place of steps.", parse.positive, traits=Trait.NONE)
    max_hours: float | None = _setting(
        None,
        "The time that you have. The run ends within it, exported and backed up.",
        parse.positive,
        traits=Trait.COMMON,
        label="Hours at most",
        hint="such as 3",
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
        "A budget for the device, such as 6GiB. It is enforced.",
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
        "Keeps a copy of the run: a folder, such as one on Google Drive, or hf://OWNER/NAME on the Hugging Face Hub.",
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

    def __init__(self, /, model: str | os.PathLike | None = None, **values: Any) -> None:
        options = values.pop("options", None) or {}
        if not isinstance(options, Mapping):
            raise InputError(f"options cannot be {options!r}. Use a mapping, such as {{'language': 'sw'}}.")
        options = dict(options)
        if "ema" in options:  # Recipes of format 1 may hold it as an option of F5-TTS.
            values["ema"] = options.pop("ema")
        for name in values.keys() - SETTINGS.keys():
            raise InputError(
                f"There is no setting called {name}. {suggest(name, SETTINGS)} "
                f"If it is an option of the model, write options={{{name!r}: ...}}."
            )
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, setting.read(name, model if name == "model" else values.get(name)))
        object.__setattr__(self, "options", options)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.epochs is not None and self.steps != "auto":
            raise InputError("Both steps and epochs are set. Keep one of them.")
        if self.step_in_backward is True and self.clipping == "global":
            raise InputError(
                "clipping=global needs all gradients at once, which step_in_backward never has. "
                "Use clipping=previous or per-tensor."
            )
        if self.clipping == "off" and self.max_grad_norm != "auto":
            raise InputError("max_grad_norm has no effect with clipping=off. Remove one of them.")
        if self.lora_alpha and not self.lora:
            raise InputError("lora_alpha has no effect without lora. Set a rank, such as lora=16, or remove it.")
        if self.fp32_layers and self.precision == "fp32":
            raise InputError("fp32_layers has no effect with precision=fp32. Remove one of them.")
        for part, whole in (("micro_batch_size", "batch_size"), ("warmup_steps", "steps")):
            small, large = getattr(self, part), getattr(self, whole)
            is_cut_short = whole == "steps" and self.max_hours  # The clock may end a run inside its warm-up.
            if "auto" not in (small, large) and small > large and not is_cut_short:
                raise InputError(f"{part} ({small}) is more than {whole} ({large}). Lower {part}.")
        check_engine(self)

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in self._stated().items())})"

    @property
    def compute_precision(self) -> str:
        """The precision that the model computes in."""
        return "fp16-true" if self.precision == "int12" else self.precision

    @property
    def backup_place(self) -> str | None:
        """Where the backup goes. None if there is none, whether `backup` is unset or `off`."""
        return None if self.backup == "off" else self.backup

    def _stated(self) -> dict[str, Any]:
        """The model, and whatever differs from the defaults."""
        defaults = Recipe().to_dict()
        return {name: value for name, value in self.to_dict().items() if name == "model" or value != defaults[name]}

    def replace(self, **changes: Any) -> "Recipe":
        return Recipe(**self.to_dict() | changes)

    def decided(self) -> "Decided":
        """With whatever is still `auto` as in a plain PyTorch loop."""
        plain = {name: setting.plain for name, setting in SETTINGS.items()}
        plain |= {"clipping": "previous"} if self.step_in_backward is True else {}
        plain |= {"max_grad_norm": "auto"} if self.clipping == "off" else {}
        values = {name: plain[name] if value == "auto" else value for name, value in vars(self).items()}
        if values["micro_batch_size"] == "auto":
            values["micro_batch_size"] = -(-values["batch_size"] // self.gpus)
        return Decided(**values | {"epochs": None})

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_yaml(self) -> str:
        return yaml.safe_dump({"version": FORMAT_VERSION} | self._stated(), sort_keys=False, allow_unicode=True)

    def save(self, path: str | os.PathLike) -> None:
        Path(path).write_text(self.to_yaml(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Recipe":
        """Read a YAML file. Paths in it are relative to the working directory, as on the command line."""
        try:
            values = yaml.load(Path(path).read_bytes(), _TextLoader)
        except OSError as error:
            raise InputError(f"The recipe {path} cannot be read: {error.strerror}. Check the path.") from None
        except yaml.YAMLError as error:
            raise InputError(f"The recipe {path} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(values, dict):
            raise InputError(f"The recipe {path} should hold lines such as `model: whisper-tiny`.")
        if values.pop("version", "1") != str(FORMAT_VERSION):
            raise InputError(f"The recipe {path} was written by a newer nbmem. Upgrade nbmem to read it.")
        return cls(**values)


class Decided(Recipe):
    """What a run is handed. `auto` is left only where it means none: no quantizing, or no norm without clipping."""


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in dataclasses.fields(Recipe) if f.metadata}


def settings_with(trait: Trait, declared: Mapping[str, Setting] = SETTINGS) -> tuple[str, ...]:
    """The names of the settings, or of a family's options, with this trait."""
    return tuple(name for name, setting in declared.items() if trait in setting.traits)


MEMORY_SETTINGS, FROZEN = settings_with(Trait.PLANNED), settings_with(Trait.FROZEN)


def allows(recipe: Recipe, **changes: Any) -> bool:
    try:
        return bool(recipe.replace(**changes))
    except InputError:
        return False


_SHARDED_CANNOT: dict[str, tuple[tuple, str]] = {
    "offload": (("cpu", "disk"), "it moves the blocks itself"),
    "frozen_precision": (("nf4", "int8"), "quantized layers cannot be cut into shards"),
    "precision": (("int12",), "packed layers cannot be cut into shards"),
}
_ZERO_CANNOT = _SHARDED_CANNOT | {
    "optimizer": (("adamw-8bit", "adafactor"), "it lays all weights end to end, which only AdamW can update"),
    "precision": (("fp16-true", "bf16-true", "int12"), "it does not round stochastically"),
    "step_in_backward": ((True,), "it updates all weights at once"),
    "clipping": (("previous", "per-tensor"), "it clips by the joint norm alone"),
}
_CANNOT = dict.fromkeys(("zero1", "zero2", "zero3"), _ZERO_CANNOT) | {
    "fsdp": _SHARDED_CANNOT | {"optimizer": (("adamw-8bit",), "its blocks of 256 would straddle the shards")}
}


def check_engine(recipe: Recipe) -> None:
    for name, (values, reason) in _CANNOT.get(recipe.engine, {}).items():
        if (value := getattr(recipe, name)) in values:
            raise InputError(
                f"engine={recipe.engine} cannot do {name}={str(value).lower()}: {reason}. "
                f"Leave {name} at auto, or use engine=ddp."
            )
    if recipe.deepspeed_config and recipe.engine in ("ddp", "fsdp"):
        raise InputError(f"deepspeed_config has no effect with engine={recipe.engine}. Remove one of them.")
    if recipe.batch_size != "auto":
        if recipe.gpus > int(recipe.batch_size):
            raise InputError(
                f"batch_size ({recipe.batch_size}) is the total over all ranks, so gpus={recipe.gpus} would leave some "
                "idle. Raise batch_size, or lower gpus."
            )
        if (
            recipe.gpus > 1
            and recipe.micro_batch_size != "auto"
            and int(recipe.micro_batch_size) > examples_per_rank(recipe)
        ):
            raise InputError(
                f"micro_batch_size ({recipe.micro_batch_size}) is more than a rank's share of the batch "
                f"({examples_per_rank(recipe)}). Lower micro_batch_size."
            )


def examples_per_rank(recipe: Recipe) -> int:
    """The most examples of a batch that fall to one rank."""
    return -(-int(recipe.batch_size) // recipe.gpus)


def uses_deepspeed(recipe: Recipe) -> bool:
    return recipe.engine.startswith("zero")


def needs_process_group(recipe: Recipe) -> bool:
    return recipe.gpus > 1 or recipe.engine not in ("auto", "ddp") or bool(recipe.deepspeed_config)


def with_frozen_settings(asked: Recipe, decided: Recipe) -> Recipe:
    """`asked`, with what an earlier start decided for its `auto`s."""
    names = [*FROZEN, "steps"] if asked.epochs is None else FROZEN
    return asked.replace(**{name: getattr(decided, name) for name in names if getattr(asked, name) == "auto"})


def asks_same_length(asked: Recipe, before: Recipe, decided: Recipe) -> bool:
    """Whether a later start leaves the length as an earlier one asked for it, or decided it."""
    steps = "auto", decided.steps, *([before.steps] if before.max_hours else [])
    return (
        asked.steps in steps and asked.epochs in (None, before.epochs) and asked.max_hours in (None, before.max_hours)
    )


def check_precision(recipe: Recipe, hardware: Hardware) -> None:
    if recipe.precision.startswith("bf16") and not hardware.has_bf16:
        raise InputError(
            f"There is no bf16 on {hardware.title}: it would be emulated, slowly, and attention would fall to a "
            f"kernel that needs far more memory. Use precision={recipe.precision.replace('bf16', 'fp16')}."
        )


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for each setting to parse: YAML takes `off` and `no` for false, and `1e-5` for text."""

    DEEPEST = 4  # An item of a list that is an option.
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """A few lines of nested aliases can stand for billions of values, and nesting can overflow the stack."""
        is_alias, self._depth = self.check_event(yaml.AliasEvent), self._depth + 1
        if self._depth > self.DEEPEST:
            raise yaml.YAMLError("it is nested more deeply than any setting. Use plain values, and lists of them.")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.YAMLError("an alias stands for a list or a mapping. Write it out.")
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("null", "~") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        values = super().construct_mapping(node, deep)
        if None in values:
            raise yaml.YAMLError("null is not the name of a setting. Remove that line.")
        for name, count in Counter(key.value for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"{name} is set twice. Keep one.")
        return values
