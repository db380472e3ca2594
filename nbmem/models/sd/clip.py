"""CLIP as Stable Diffusion reads long captions with it: a window at a time, with the windows' states joined.

ComfyUI, AUTOMATIC1111 and kohya's trainer do the same. The stock diffusers pipeline reads only the first window.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.diffusion.text_encoders import Lengths, TextEncoder, bytes_as_tokens
from nbmem.models.model import Tensors
from nbmem.models.sd.spec import MOST_CAPTION_TOKENS, WINDOW_TOKENS

WINDOW = WINDOW_TOKENS + 2  # Each window has a start token and an end token of its own.


class Clip(TextEncoder):
    """A CLIP text encoder that reads any number of windows. `caption_tokens` is the value of that option.

    `lengths` counts only the caption's own tokens, 75 to a window. The tensors have 77 positions for each window.
    """

    def __init__(
        self,
        title: str,
        pipeline: Pipeline,
        component: str,
        caption_tokens: str,
        run: Callable[[Any, Tensors], Tensors],
    ) -> None:
        lengths = Lengths.from_option(
            caption_tokens, default=WINDOW_TOKENS, most=MOST_CAPTION_TOKENS, step=WINDOW_TOKENS
        )
        super().__init__(title, pipeline, component, lengths, run)

    def count(self, text: str) -> int:
        return len(self._ids(text))

    def tokens(self, text: str) -> Tensors:
        if self.tokenizer is None:
            return bytes_as_tokens(text, self.most_positions([text]))
        ids = self._ids(text)
        joined = []
        for start in range(0, self.length_of(text), WINDOW_TOKENS):
            window = [self.tokenizer.bos_token_id, *ids[start : start + WINDOW_TOKENS], self.tokenizer.eos_token_id]
            joined += window + [self.tokenizer.pad_token_id] * (WINDOW - len(window))
        input_ids = torch.tensor(joined)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def most_positions(self, captions: Sequence[str]) -> int:
        return super().most_positions(captions) // WINDOW_TOKENS * WINDOW

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
