"""How often the verdict is wrong, and whether `evaluate` agrees with plain transformers, jiwer and sacrebleu.

`python -m benchmarks.verdict [noise] [language] [speech]` runs those parts, or all of them. The first is a simulation.
The others train released weights for a few steps, so that there is a result to score.
"""

import csv
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import nbmem
from benchmarks.harness import print_table, shared
from nbmem.api.evaluation import Evaluation
from nbmem.metrics import METRICS, Tally
from nbmem.text_scores import normalise
from nbmem.ui.terminal import run_text
from nbmem.verdict import judge

PAIRS = 1000
SIZES = 3, 6, 12, 50


def draw_models(metric: str, rng: np.random.Generator, count: int, gain: float = 0) -> list[list[Tally]]:
    """Return two models' tallies. Some examples are hard for both. The second answers `gain` more of them rightly."""
    hardness = rng.random(count)
    lengths = rng.integers(1, 40, count)

    def draw(gain: float) -> list[Tally]:
        if metric == "exact":
            return [(float(is_right), 1) for is_right in rng.random(count) > hardness * (1 - 2 * gain)]
        if metric == "loss":  # With a long tail, and weighted by length.
            return list(zip(lengths * hardness * rng.lognormal(0, 1.5, count), lengths, strict=True))
        return list(zip(rng.binomial(lengths, hardness / 10), lengths, strict=True))

    return [draw(0), draw(gain)]


def noise(_: Path) -> None:
    def share_of_claims(metric: str, count: int, gain: float, pairs: int) -> str:
        rng = np.random.default_rng(count)
        outcomes = [judge(METRICS[metric], *draw_models(metric, rng, count, gain)).outcome for _ in range(pairs)]
        return f"{1 - outcomes.count('cannot tell') / pairs:.1%}"

    cases = [(f"equal, by {metric}", metric, 0.0, PAIRS) for metric in ("exact", "wer", "loss")]
    cases += [(f"exact from 50% to {0.5 + gain:.0%}", "exact", gain, PAIRS // 5) for gain in (0.1, 0.25, 0.45)]
    rows = ([title, *(share_of_claims(metric, n, gain, pairs) for n in SIZES)] for title, metric, gain, pairs in cases)
    print_table(["called better or worse", *(f"{count} examples" for count in SIZES)], rows)


def language(folder: Path) -> None:
    import sacrebleu
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def some_rows(name: str, count: int) -> list[list[str]]:
        """Write rows with distinct prompts to a file of the same name, and return them."""
        with shared(f"data/text/e2e/{name}").open() as file:
            _, *rows = csv.reader(file)
        distinct = list({row[0]: row[:2] for row in rows}.values())
        rows = distinct[:: len(distinct) // count][:count]
        with (folder / name).open("w") as file:
            csv.writer(file).writerows([["prompt", "answer"], *rows])
        return rows

    some_rows("train.csv", 30)
    rows = some_rows("test.csv", 8)
    recipe = nbmem.Recipe("smollm2-135m", data=folder / "train.csv", steps=6, batch_size=4, replay=0, sample_share=0)
    run = nbmem.train(recipe, folder / "language")
    evaluation = run.evaluate(folder / "test.csv")
    print(run_text(run), evaluation, sep="\n\n")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.model), AutoTokenizer.from_pretrained(run.model)
    outputs = []
    for prompt, _ in rows:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.float().generate(**inputs, max_new_tokens=256, do_sample=False)
        outputs.append(tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
    _print_agreement(evaluation, "chrf", outputs, sacrebleu.corpus_chrf(outputs, [[row[1] for row in rows]]).score)


def speech(folder: Path) -> None:
    import jiwer
    import soundfile
    import soxr
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    def some_clips(name: str, count: int) -> list[list[str]]:
        """Write a list of clips from all over a split, and return its rows."""
        with shared(f"data/fsdd/{name}/metadata.csv").open() as file:
            _, *rows = csv.reader(file)
        rows = [[str(shared(f"data/fsdd/{name}/{row[0]}")), row[1]] for row in rows[:: len(rows) // count][:count]]
        with (folder / f"{name}-clips.csv").open("w") as file:
            csv.writer(file).writerows([["file_name", "text"], *rows])
        return rows

    some_clips("train", 40)
    rows = some_clips("test", 12)
    recipe = nbmem.Recipe("whisper-tiny", data=folder / "train-clips.csv", steps=4, batch_size=2, sample_share=0)
    run = nbmem.train(recipe, folder / "speech")
    evaluation = run.evaluate(folder / "test-clips.csv")
    print(run_text(run), evaluation, sep="\n\n")

    model = WhisperForConditionalGeneration.from_pretrained(run.model).float()
    processor = WhisperProcessor.from_pretrained(run.model)
    outputs = []
    for file, _ in rows:
        features = processor(soxr.resample(*soundfile.read(file), 16_000), sampling_rate=16_000, return_tensors="pt")
        outputs.append(processor.decode(model.generate(**features)[0], skip_special_tokens=True).strip())
    wer = jiwer.wer([normalise(row[1]) for row in rows], [normalise(output) for output in outputs])
    _print_agreement(evaluation, "wer", outputs, wer)


def _print_agreement(evaluation: Evaluation, metric: str, outputs: list[str], value: float) -> None:
    same = Counter(answer["after"] for answer in evaluation.answers) & Counter(outputs)
    row = [metric, f"{evaluation.after[metric]:.4f}", f"{value:.4f}", f"{same.total()} of {len(outputs)}"]
    print_table(["metric", "evaluate", "plain libraries on the export", "the same outputs"], [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (noise, language, speech)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
