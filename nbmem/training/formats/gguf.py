"""A language model as one GGUF file in Q8_0, with a Modelfile for Ollama."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbmem.models.language.gguf_export import has_architecture
from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.saved_weights import SavedWeights

FILE_NAME = "model.gguf"
TEXT_ALONE = (
    "The GGUF holds the text model alone. For it to read pictures, llama.cpp needs the vision tower as a second file: "
    "give the run's model folder to its convert_hf_to_gguf.py, with --mmproj."
)


def write(folder: Path, family: "Family", weights: "SavedWeights", file_name: str = FILE_NAME) -> str | None:
    from nbmem.models.language.gguf_export.templates import modelfile
    from nbmem.models.language.gguf_export.writer import write_gguf

    task: Any = family.task
    title = f"{Path(family.source.name).name}, fine-tuned"
    write_gguf(folder / file_name, weights.model, weights, task.processor, title)
    (folder / "Modelfile").write_text(modelfile(file_name, task.processor), encoding="utf-8")
    has_vision_tower = getattr(weights.model.config, "vision_config", None) is not None
    return TEXT_ALONE if has_vision_tower else None


FORMAT = ExportFormat(
    name="gguf",
    help="One file of 8 bits a weight, for the apps Ollama, LM Studio and llama.cpp.",
    write=write,
    main_file=FILE_NAME,
    families=("language",),
    suits=lambda recipe, source: has_architecture(source.config("config.json")),
)
