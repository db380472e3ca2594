"""How the time and the host RAM for reading and tokenizing text grow with its size.

python -m benchmarks.long_text

It measures a fiftieth and a tenth of a 500 MB text and of 1,000,000 chat rows, each in a fresh process, with SmolLM2's
tokenizer. The figures for the full sizes are extrapolated along the line through those two.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from nbmem import Recipe
from nbmem.memory.budget import peak_resident_bytes, resident_bytes
from nbmem.units import format_bytes

FULL_TEXT_BYTES = 500_000_000
FULL_ROWS = 1_000_000
SHARES = (1 / 50, 1 / 10)


def problems() -> Iterator[tuple[str, str]]:
    """Yield GSM8K's questions and answers without end. Each is numbered, so that no cache of tokens knows it."""
    with harness.shared("data/text/gsm8k/train.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    for number, row in enumerate(itertools.cycle(rows)):
        yield f"Problem {number}. {row['question']}", f"Solution {number}. {row['answer']}"


def write_text(file: Path, share: float) -> None:
    with file.open("wb") as stream:
        for question, answer in problems():
            stream.write(f"{question}\n{answer}\n\n".encode())
            if stream.tell() >= share * FULL_TEXT_BYTES:
                return


def write_chats(file: Path, share: float) -> None:
    with file.open("w", encoding="utf-8") as stream:
        for question, answer in itertools.islice(problems(), round(share * FULL_ROWS)):
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            stream.write(json.dumps({"messages": messages}) + "\n")


def measure_here(file: str) -> dict[str, float]:
    """Do what a run does before it loads the model. Times are of the CPU, and RAM is what the data adds."""
    from nbmem.models.dataset import Dataset
    from nbmem.models.family import load_family

    recipe = Recipe("smollm2-135m", data=file)
    family = load_family(recipe)
    family.task.setup([])
    family.task.processor.stop_ids()  # Loads the tokenizer's code, which is no part of the data's cost.
    family = load_family(recipe)
    before_bytes = resident_bytes()
    started_s = time.process_time()
    data = Dataset.read(recipe)
    read_s = time.process_time() - started_s
    forecast_bytes = resident_bytes() - before_bytes + family.task.preprocessing_bytes(data.training)
    started_s = time.process_time()
    data = data.preprocessed(family)
    data.fingerprint()
    return {
        "tokens": sum(sequence.tokens for sequence in data.training),
        "read_s": read_s,
        "tokenize_s": time.process_time() - started_s,
        "peak_bytes": peak_resident_bytes() - before_bytes,
        "forecast_bytes": forecast_bytes,
    }


def measure_apart(file: Path) -> dict[str, float]:
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.long_text", file], text=True)
    return json.loads(printed.splitlines()[-1])


def table_row(title: str, figures: dict[str, float]) -> list[str]:
    times = [f"{figures[name]:.1f}" for name in ("read_s", "tokenize_s")]
    sizes = [format_bytes(int(figures[name])) for name in ("peak_bytes", "forecast_bytes")]
    return [title, f"{figures['tokens'] / 1e6:.1f} M", *times, *sizes]


def rows(folder: Path) -> Iterator[list[str]]:
    kinds = [
        ("text.txt", write_text, lambda share: f"{share * FULL_TEXT_BYTES / 1e6:.0f} MB of text"),
        ("chats.jsonl", write_chats, lambda share: f"{share * FULL_ROWS:,.0f} chat rows"),
    ]
    for name, write, title in kinds:
        measured = []
        for share in SHARES:
            write(folder / name, share)
            measured.append(measure_apart(folder / name))
            yield table_row(title(share), measured[-1])
        small, large = measured
        reach = (1 - SHARES[0]) / (SHARES[1] - SHARES[0])
        full = {key: small[key] + reach * (large[key] - small[key]) for key in small}
        yield table_row(f"{title(1)}, extrapolated", full)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_here(sys.argv[1])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            columns = ["data", "tokens", "reading, s", "tokenizing, s", "peak RAM added", "its forecast"]
            harness.print_table(columns, rows(Path(scratch)))
