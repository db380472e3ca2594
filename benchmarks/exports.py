"""GGUF in llama.cpp, the memory that writing it takes, and `predict` on a long recording.

python -m benchmarks.exports [gguf|memory|speech]

`gguf` needs llama.cpp's llama-completion on the PATH.
"""

import csv
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import nbmem
from benchmarks import harness
from nbmem.data.audio import audio_example, load_audio
from nbmem.questions import call_once
from nbmem.units import format_bytes

PROMPTS = 12
TABLE_ROWS = 2**22  # With 128 columns, a table of 1 GiB in 16 bits.


def gguf(folder: Path) -> None:
    """Tune SmolLM2 a little on E2E, and count the prompts on which llama.cpp's greedy answer is nbmem's."""
    with harness.shared("data/text/e2e/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    distinct = list({row[0]: row for row in rows}.values())
    for name, some in (("train", distinct[PROMPTS + 2 :][:40]), ("validation", distinct[PROMPTS:][:2])):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *some])
    data = {"data": folder / "train.csv", "validation_data": folder / "validation.csv"}
    recipe = nbmem.Recipe("smollm2-135m", **data, batch_size=4, steps=6, lr=3e-4, replay=0, sample_share=0)
    run = nbmem.train(recipe, folder / "run")
    exported = run.export(format="gguf")
    same = 0
    for row in run.predict([row[0] for row in distinct[:PROMPTS]]):
        command = ["llama-completion", "-m", exported, "--jinja", "--single-turn", "--no-display-prompt"]
        command += ["--temp", "0", "-n", "512", "-c", "1024", "-t", "1", "-p", row["prompt"]]
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
        said = said.replace("[end of text]", "").strip()
        same += said == row["prediction"].strip()
        print(f"nbmem:     {row['prediction']}\nllama.cpp: {said}")
    print(f"\n{same} of {PROMPTS} answers are the same. The file has {format_bytes(exported.stat().st_size)}.")


def memory(folder: Path) -> None:
    """Write the GGUF of a tiny Gemma 4 with a huge table, at a strength, and say by how much the process grows."""
    from benchmarks.exports import _growth_in_export  # By its module's name, which a child process can import.

    grown_bytes, size_bytes, cpu_s = call_once(_growth_in_export, str(folder))
    print(
        f"\nThe file has {format_bytes(size_bytes)}. It took {cpu_s:.0f} CPU-seconds and {format_bytes(grown_bytes)}."
    )


def _growth_in_export(home: str) -> tuple[int, int, float]:
    import json

    import torch

    from nbmem.memory.tensor_files import TensorFile, row_ranges, write_tensors
    from nbmem.models.family import load_family
    from nbmem.models.language.tiny_types import write_tiny_model
    from nbmem.training.export import export

    base = write_tiny_model(Path(home, "base"), "gemma4_text")
    config = json.loads((base / "config.json").read_text()) | {"vocab_size_per_layer_input": TABLE_ROWS}
    (base / "config.json").write_text(json.dumps(config))
    small = TensorFile((base / "model.safetensors").rename(Path(home, "small.safetensors")))
    table, spec = "model.embed_tokens_per_layer.weight", (torch.bfloat16, (TABLE_ROWS, 128))
    ranges = row_ranges(spec)
    rows = torch.randn(len(ranges[0]), 128, dtype=torch.bfloat16)

    def read(name: str):
        return (rows[: len(some)] for some in ranges) if name == table else small.read(name)

    write_tensors(base / "model.safetensors", small.specs | {table: spec}, read)
    recipe = nbmem.Recipe(base)
    family = load_family(recipe)
    family.task.setup([])
    before_kib, began_s = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    file = export(family, recipe, [base / "model.safetensors"], Path(home, "model.gguf"), "gguf", strength=0.7)
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
    return 1024 * grown_kib, file.stat().st_size, time.process_time() - began_s


def speech(folder: Path) -> None:
    """Join LJSpeech's clips into one recording, and transcribe it with `predict` and with transformers' long form."""
    import transformers

    from nbmem.models.recognition import error_rates

    voice = harness.shared("data/ljspeech")
    listed = [line.split("|") for line in (voice / "metadata.csv").read_text().splitlines()]
    clips = [audio_example(str(voice / f"wavs/{name}.wav")) for name, *_ in listed]
    sound = np.concatenate([load_audio(clip, 16000) for clip in clips])
    soundfile.write(folder / "long.wav", sound, 16000)
    said = " ".join(cells[-1] for cells in listed)
    recipe = nbmem.Recipe("whisper-tiny", data=voice, steps=1, batch_size=1, lr=1e-6, sample_share=0)
    run = nbmem.train(recipe, folder / "run")

    (row,) = run.predict(folder / "long.wav", folder / "long.srt")
    print((folder / "long.srt").read_text())
    processor = transformers.WhisperProcessor.from_pretrained(run.model)
    inputs = processor(sound, sampling_rate=16000, truncation=False, return_attention_mask=True, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(run.model)
    (theirs,) = processor.batch_decode(model.generate(**inputs, return_timestamps=True), skip_special_tokens=True)
    heard = {"predict": row["prediction"], "transformers' long form": theirs}
    rates = [[name, f"{error_rates([said], [text])['wer']:.1%}"] for name, text in heard.items()]
    harness.print_table([f"{len(sound) / 16000:.0f} s, {len(said.split())} words", "WER"], rates)


if __name__ == "__main__":
    benchmarks = {"gguf": gguf, "memory": memory, "speech": speech}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder))
