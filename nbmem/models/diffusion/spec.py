"""How diffusion families read their data and recognise their models. Nothing here imports torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nbmem.data.examples import Listing
from nbmem.data.source import DataSource
from nbmem.errors import InputError
from nbmem.models.diffusion.configs import INDEX
from nbmem.models.single_file import Layout, tensors_in
from nbmem.models.source import ModelSpec, Source

PICTURES_HELP = "Pictures, each with its caption in a .txt file of the same name. With `prompt`, none needs a caption."
LOADING_CODE = """\
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained(FOLDER)"""
FileOpener = Callable[[Source], Source | None]


def read_pictures(data: DataSource, options: Mapping[str, Any], **reader: Any) -> Listing:
    """Read captioned pictures. `reader` goes to `read_captioned`: Wan passes `read=`, to list its videos too."""
    from nbmem.data.images import read_captioned

    names = "prompt", "trigger", "caption_lines", "prior_data", "prior_prompt"
    return read_captioned(data, **{name: options[name] for name in names}, **reader)


def is_pipeline(class_name: str) -> Callable[[Source], bool]:
    """Return a test of whether a folder or repository holds a diffusers pipeline of this class."""
    return lambda source: source.config(INDEX).get("_class_name") == class_name


def with_rest_of_pipeline(source: Source, released: ModelSpec) -> Source:
    """Return `source` with a pipeline for the components that its file lacks: the file's folder, or else `released`."""
    assert source.file
    beside = replace(source, folder=source.file.parent)
    if beside.config(INDEX).get("_class_name") == released.configs[INDEX]["_class_name"]:
        return beside
    return replace(source, hub_id=released.hub_id, entry=released)


def transformer_opener(model: ModelSpec, layout: Layout, *, mark: str, transformer_bytes: int) -> FileOpener:
    """Return a `FamilySpec.open_file` for files that hold this model's transformer.

    Such a file is recognised by `mark` in the name of a tensor. `transformer_bytes` is the size of the released
    transformer, which then need not be downloaded.
    """

    def open_file(source: Source) -> Source | None:
        assert source.file
        tensors = tensors_in(source.file)
        if not any(mark in name for name in tensors):
            return None
        if any("lora" in name for name in tensors):
            raise InputError(f"{source.name} is a LoRA. Merge it into its base model, and name the result.")
        opened = with_rest_of_pipeline(source, replace(model, download_bytes=model.download_bytes - transformer_bytes))
        if opened.folder:  # That folder's config says how large the transformer is.
            return opened
        headers = [header for header in layout.network_in(source.file, tensors).values() if header]
        count = sum(math.prod(shape) for dtype, shape in headers if "F" in dtype)  # F16, BF16, F32 and F8.
        if headers and not math.isclose(count, model.parameters, rel_tol=1e-3):
            raise InputError(
                f"{source.name} holds {count:,} parameters, where {model.name} has {model.parameters:,}. It is another "
                "size, a shard, or quantized. Use a whole file in fp8 or wider, or name the pipeline's folder."
            )
        return opened

    return open_file
