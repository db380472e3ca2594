"""TRL's SFTTrainer on pictures, in fp32 with AdamW, on the batches that nbmem would train on. It prints JSON.

python -m benchmarks.stock_vision_sft RECIPE.yaml OUT

TRL opens the pictures, and makes the tokens and their mask itself. It gets the prompt already templated, because from
a conversation it would also train the newline that follows the end of the turn.
"""

import itertools
import json
import sys

import torch
from datasets import Dataset as Rows
from datasets import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import nbmem
from benchmarks import trl_runs
from nbmem.data.conversations import PICTURE_MARK
from nbmem.models.family import load_family


def main(recipe: nbmem.Recipe, out: str) -> None:
    family = load_family(recipe)
    schedule = trl_runs.schedule_of(recipe, family)
    steps = [schedule.examples(step) for step in range(1, recipe.steps + 1)]
    size = {"longest_edge": family.options["image_size"]}
    processor = AutoProcessor.from_pretrained(family.source.hub_id, size=size)
    rows = []
    for example in itertools.chain.from_iterable(steps):
        question, answer = example.source.turns
        content = [{"type": "image"}, {"type": "text", "text": question.text.removeprefix(PICTURE_MARK)}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        completion = f" {answer.text}{processor.tokenizer.eos_token}"
        rows.append({"image": question.pictures[0], "prompt": prompt, "completion": completion})
    arguments = SFTConfig(out, max_length=None, **trl_runs.settings_like(recipe))
    model = AutoModelForImageTextToText.from_pretrained(family.source.hub_id, dtype=torch.float32)
    data = Rows.from_list(rows).cast_column("image", Image())
    trainer = SFTTrainer(model, arguments, None, data, processing_class=processor)
    print(json.dumps(trl_runs.train(trainer)))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]), sys.argv[2])
