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
from benchmarks.stock_sft import Clock
from nbmem.data.conversations import PICTURE_MARK
from nbmem.memory.budget import peak_resident_bytes
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.loader import Schedule


def main(recipe: nbmem.Recipe, out: str) -> None:
    family = load_family(recipe)
    schedule = Schedule(family, Dataset.read(recipe).preprocessed(family).training, recipe)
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
    arguments = SFTConfig(
        out,
        per_device_train_batch_size=recipe.batch_size,
        train_sampling_strategy="sequential",
        max_steps=recipe.steps,
        max_length=None,
        learning_rate=recipe.lr,
        warmup_steps=recipe.warmup_steps,
        gradient_checkpointing=False,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = AutoModelForImageTextToText.from_pretrained(family.source.hub_id, dtype=torch.float32)
    clock = Clock()
    data = Rows.from_list(rows).cast_column("image", Image())
    trainer = SFTTrainer(model, arguments, None, data, processing_class=processor, callbacks=[clock])
    trainer.train()
    figures = {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "steps_s": [end - start for start, end in itertools.pairwise(clock.ends_s)],
        "host_peak_bytes": peak_resident_bytes(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]), sys.argv[2])
