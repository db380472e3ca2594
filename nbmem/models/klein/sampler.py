"""klein's Sampler: draws from prompts, and edits pictures."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbmem.data.images import image_example
from nbmem.data.inputs import Input
from nbmem.data.pictures import Edit, Picture
from nbmem.data.pixels import load_image
from nbmem.data.rows import Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.data.suffixes import IMAGES
from nbmem.errors import InputError
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.klein.task import EditTask
from nbmem.models.predictor import Predictor


class EditSampler(PromptSampler):
    """A request for an edit is an `Edit`. Where no result is expected, its first control picture stands for that."""

    task: EditTask

    @property
    def reads_pictures(self) -> bool:
        return bool((self.task.from_data or {}).get("edits"))

    def predictor(self, examples: Sequence[Picture]) -> Predictor:
        return EditPredictor(self, examples) if self.reads_pictures else super().predictor(examples)

    def requests(self, asked: Sequence[str], validation: Sequence[Picture]) -> list[Picture]:
        """Take each instruction with the pictures that come before it. One without any edits a held-out picture."""
        held_out = validation[0] if validation and isinstance(validation[0], Edit) else None
        requests: list[Picture] = []
        for files, text in _with_pictures(asked or self.options.prompts) or [([], "")]:
            instruction = text or self.options.prompt or (_only_instruction(validation) if files else "")
            if files and not instruction:
                raise InputError(f"There is no instruction for {files[-1]}. After the picture, say what to change.")
            prompts = super().requests([instruction] if instruction else [], validation)
            if files:
                controls = [image_example(file) for file in files]
                edit = Edit.of(controls[0], controls)
            elif held_out and prompts[0].text in held_out.texts:
                edit = held_out
            elif held_out:
                edit = Edit.of(held_out.control_pictures[0], held_out.control_pictures)
            else:
                requests += prompts
                continue
            requests += [replace(edit, text=prompt.text, captions=(), variant=prompt.variant) for prompt in prompts]
        return requests

    def label(self, request: Picture) -> str:
        if not isinstance(request, Edit):
            return super().label(request)
        names = ", ".join(Path(file).name for file in request.controls)
        order = " (before, expected, result)" if _has_expected_result(request) else ""
        return f"{names}: {request.text}{order}"

    def write(self, stem: str, frames: np.ndarray, request: Picture) -> str:
        """Write the result. For a held-out edit, put the pictures before it and the expected one to its left."""
        if isinstance(request, Edit) and _has_expected_result(request):
            height, width = self.task.size_of(request)
            before = []
            for control in request.control_pictures:
                own_width = width if control.has_shape_of(request) else round(height * control.width / control.height)
                before.append(load_image(control, height, max(1, own_width)))
            frames = np.concatenate([*before, load_image(request, height, width), frames[0]], axis=1)[None]
        return super().write(stem, frames, request)


class EditPredictor(Predictor):
    """Edits each picture by its own instruction, from its row or a .txt file beside it, or else by the run's."""

    file_suffixes = IMAGES
    edits = True

    def requests(self, one: Input) -> list[Picture]:
        row = one.listed or Row(one.file)
        if not row.text:
            row, *_ = Sidecars(Reading()).read(replace(row, file=one.file))
        return self._sampler.requests(list(filter(None, [one.file, row.text])), self._examples)[:1]


def _only_instruction(examples: Sequence[Picture]) -> str:
    """Return the instruction that several examples all have, or "" if there is none such."""
    texts = {example.text for example in examples}
    return texts.pop() if len(examples) > 1 and len(texts) == 1 else ""


def _has_expected_result(request: Edit) -> bool:
    return request.file != request.controls[0]


def _with_pictures(asked: Sequence[str]) -> list[tuple[list[str], str]]:
    """Return each text with the paths of pictures before it. A path is an item, or one of an item's first lines."""
    groups: list[tuple[list[str], str]] = []
    files: list[str] = []
    for item in asked:
        lines = item.strip().splitlines()
        while lines and _is_path_of_picture(lines[0].strip()):
            files.append(lines.pop(0).strip())
        if lines or not files:
            groups.append((files, "\n".join(lines)))
            files = []
    if files:  # With no instruction after them, each is edited alone.
        groups += [([file], "") for file in files]
    return groups


def _is_path_of_picture(text: str) -> bool:
    """Return whether a text names a picture. A mistyped path does, but a sentence that ends like one does not."""
    return text.lower().endswith(IMAGES) and (" " not in text or "/" in text or Path(text[:255]).is_file())
