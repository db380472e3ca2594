"""The panel's first screen in words that need no knowledge of machine learning, and the topics of the other settings.

A setting that is not named here still appears: with its declared help, under the topic that its traits suggest.
"""

from nbmem.data.kinds import Kind
from nbmem.settings import Setting, Trait

# For each kind of data: its button, and what a model can learn from it.
SUBJECTS = {
    Kind.SPEECH: ("Speech", "Teach a model to write down your recordings, or to speak in their voice."),
    Kind.PICTURES: ("Pictures", "Teach a model to draw a style, a person or a thing from your pictures."),
    Kind.VIDEOS: ("Video", "Teach a model to make videos like yours."),
    Kind.TEXT: ("Text", "Teach a model to answer as your examples do: to label, extract, chat, or read pictures."),
}

HELP = {
    "data": "The examples to learn from. Upload or choose them, or type their path or a Hugging Face dataset's name.",
    "model": "It has been trained already, and goes on to learn from your data. Larger ones learn better, but slower.",
    "train": "Training only a part of the model takes less memory and time, and may learn less.",
    "precision": "How many bits each number takes: fewer need less memory.",
    "checkpointing": "Saves GPU memory by computing some things twice, which is slower.",
    "max_hours": "If the run would take longer than this, it is shortened.",
}

_CHOICES = {
    ("train", "all"): "the whole model",
    ("train", "last:2"): "only its last 2 blocks",
    ("train", "last:4"): "only its last 4 blocks",
    ("precision", "fp32"): "32 bits: most memory (fp32)",
    ("precision", "fp16-mixed"): "32 and 16 bits: fast (fp16-mixed)",
    ("precision", "bf16-mixed"): "32 and 16 bits, newer GPUs (bf16-mixed)",
    ("precision", "fp16-true"): "16 bits: less memory (fp16-true)",
    ("precision", "bf16-true"): "16 bits, newer GPUs (bf16-true)",
    ("precision", "int12"): "12 bits: least memory (int12)",
    ("checkpointing", "off"): "off: fastest",
    ("checkpointing", "blocks"): "on: less memory",
    ("checkpointing", "deep"): "deep: least memory",
}

DATA = "Data"
LEARNING = "Length and learning"
MEMORY = "Memory and speed"
FORGETTING = "Forgetting"
MODEL = "This model"
CHECKING = "Validation and samples"
KEEPING = "Saving and backup"
SEVERAL_GPUS = "Several GPUs"
TOPICS = DATA, LEARNING, MEMORY, FORGETTING, MODEL, CHECKING, KEEPING, SEVERAL_GPUS

_NAMED_TOPICS = {
    DATA: ("max_skipped",),
    LEARNING: ("clipping", "max_grad_norm", "batch_size", "objective"),
    MEMORY: ("frozen_precision", "fp32_layers", "gpu_memory", "host_memory", "lora", "lora_alpha"),
    FORGETTING: ("replay", "replay_data"),
    MODEL: ("random_weights",),
    CHECKING: ("validation_data", "eval_every", "patience", "tracker"),
    KEEPING: ("save_every", "backup", "session_hours"),
    SEVERAL_GPUS: ("gpus", "engine", "deepspeed_config"),
}


def choice(name: str, value: str) -> str:
    """Return the label of one value in a setting's list."""
    if value == "auto":
        return "automatic"
    fallback = f"only its {value}" if name == "train" else value
    return _CHOICES.get((name, value), fallback)


def decided(name: str, value: str) -> str:
    """Say what the planner made of a setting that was left automatic."""
    if name == "checkpointing" and value[0].isdigit():
        return f"now on in {float(value):.0%} of the model"
    short, _, _ = choice(name, value).partition(":")
    return f"now {short.partition(' (')[0]}"


def topic_of(name: str, setting: Setting, is_option: bool) -> str:
    """Return the topic under “More settings” that a setting, or an option of a family, belongs to."""
    for topic, names in _NAMED_TOPICS.items():
        if name in names:
            return topic
    if name.startswith("sample_"):
        return CHECKING
    if Trait.DATA in setting.traits:
        return DATA
    if is_option:
        return MODEL
    return MEMORY if Trait.PLANNED in setting.traits else LEARNING
