"""SmolVLM-256M learns to read rendered receipts into JSON, and takes the same steps as TRL.

python -m benchmarks.receipts learn [--receipts 200 --held-out 40 --steps N --batch-size N --train all --out FOLDER]
python -m benchmarks.receipts trl [--steps 6 --batch-size 2]

`trl` needs `pip install trl`. The receipts are those of nbmem.tutorials.receipts, read at one tile of 512 pixels.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.turns import in_turns
from nbmem.tutorials.receipts import QUESTION, write_receipts
from nbmem.units import format_bytes

PLAIN = {"precision": "fp32", "optimizer": "adamw", "step_in_backward": False, "checkpointing": "off"}


def receipts(folder: Path, count: int, held_out: int, **settings) -> nbmem.Recipe:
    """Return a run on so many receipts, which is scored on others."""
    return nbmem.Recipe(
        "smolvlm-256m",
        data=write_receipts(folder / "train", count),
        validation_data=write_receipts(folder / "held", held_out, seed=1),
        sample_share=0,
        options={"image_size": 512},
        **{name: value for name, value in settings.items() if value is not None},
    )


def answers_in_transformers(model_folder: Path, pictures: list[str]) -> list[str]:
    """Return an export's answers as the docs show it: with its own processor and generation config, one at a time."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(model_folder)
    processor = AutoProcessor.from_pretrained(model_folder)
    answers = []
    for picture in pictures:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        written = model.generate(**inputs, max_new_tokens=100)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(written, skip_special_tokens=True).strip())
    return answers


def learn(folder: Path, asked: argparse.Namespace) -> None:
    """Print the share of held-out fields that the base and the result read rightly, and check the export."""
    settings = {"steps": asked.steps, "batch_size": asked.batch_size, "train": asked.train, "replay": asked.replay}
    run = nbmem.train(
        receipts(folder, asked.receipts, asked.held_out, eval_every=asked.steps, **settings), folder / "run"
    )
    scored = (
        run if len(run.answers) == asked.held_out else run.evaluate()
    )  # On a slow machine, a run answers only some.
    sides = {"base": scored.before, "trained": scored.after}
    rows = [[name, f"{scores['json']:.1%}", f"{scores['loss']:.4f}"] for name, scores in sides.items()]
    harness.print_table(["", "held-out fields right", "loss"], rows)
    print(f"\n{scored.verdict}")
    for answer in scored.answers[:2]:
        print(f"\nlabel:   {answer['label']}\nbase:    {answer['before']}\ntrained: {answer['after']}", flush=True)
    theirs = answers_in_transformers(run.model, [answer["file"] for answer in scored.answers])
    same = sum(answer["after"] == text for answer, text in zip(scored.answers, theirs, strict=True))
    print(f"\nPlain transformers gives {same} of these {len(theirs)} answers from the export, to the character.")


def trl(folder: Path, asked: argparse.Namespace) -> None:
    """Compare the losses, the speed and the memory of the same plain steps in nbmem and in TRL."""
    steps, batch_size = asked.steps or 6, asked.batch_size or 2
    settings = {"steps": steps, "batch_size": batch_size, "lr": 3e-5, "warmup_steps": 0, "replay": 0}
    recipe = receipts(folder, steps * batch_size, 1, **settings, **PLAIN)
    peer = partial(harness.train_with_peer, "stock_vision_sft", recipe, folder, folder / "trl")
    theirs, ours = in_turns(peer, partial(harness.train, recipe))

    def row(name: str, result: dict) -> list[str]:
        step_s = statistics.median(result["steps_s"][1 - steps :]) / 2  # Each side had the machine half of the time.
        losses = result["losses"]
        return [name, f"{losses[0]:.6f}", f"{losses[-1]:.6f}", f"{step_s:.1f}", format_bytes(result["host_peak_bytes"])]

    columns = ["", "first loss", "last loss", "s a step", "whole process"]
    harness.print_table(columns, [row("TRL", theirs), row("nbmem", ours)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["learn", "trl"])
    parser.add_argument("--receipts", type=int, default=200)
    parser.add_argument("--held-out", type=int, default=40)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--train")
    parser.add_argument("--replay")
    parser.add_argument("--out", type=Path, help="Keep the receipts and the run in this folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"learn": learn, "trl": trl}[arguments.benchmark](arguments.out or Path(scratch), arguments)
