"""Wrote the folder bd3b70a/ beside it, with the code of that commit. It runs with no other.

    cd CHECKOUT && PYTHONPATH=. python .../write_bd3b70a.py FOLDER

The base model is served as example/llama by that commit's stand-in for the Hub. In what nbmem wrote, the working folder
is then called /content and the machine colab, and the checkpoints' hashes follow. Nothing else is edited.
"""

import json
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

HOME = Path(tempfile.mkdtemp())
MODEL = "example/llama"
STOPPED_AT = 2


def write_model_and_data() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from nbmem.models.family import write_tiny

    tiny = write_tiny("language", HOME / "tiny")
    shutil.copytree(tiny.model, HOME / "base")
    shutil.copytree(tiny.data, HOME / "data")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig.from_pretrained(tiny.model, **sizes)).save_pretrained(HOME / "base")


def train(recipe, name, stop_after=None):
    """Run nbmem.start with the worker's job done in this process, so that it can be stopped at an exact step."""
    import nbmem
    from nbmem import hardware
    from nbmem.api import client
    from nbmem.worker.training import train_and_report

    out = HOME / "runs" / name

    def work(_output, _errors, _descriptors, job, _ranks):
        asked = nbmem.Recipe(**json.loads(job)["recipe"])
        train_and_report(asked, out, hardware.this_cpu(), False, lambda: nbmem.Run(out).steps == stop_after)

    client.spawn = work
    return nbmem.start(recipe, out)


def write_runs(hub) -> dict:
    import nbmem
    from nbmem.worker import jobs

    recipe = nbmem.Recipe(MODEL, data=HOME / "data", batch_size=4, steps=4, lr=1e-2, sample_share=0)
    lora = recipe.replace(lora=2, lora_alpha=4)
    train(recipe, "full", STOPPED_AT)
    train(lora, "lora", STOPPED_AT)
    full_run = train(recipe, "undisturbed")
    lora_run = train(lora, "undisturbed-lora")

    jobs.export(full_run.folder, str(HOME / "delta.safetensors"), "last", "delta")
    shutil.copytree(lora_run.folder / "lora", HOME / "adapter")
    (HOME / "merged").mkdir()
    for name in ("delta.safetensors", "adapter"):
        jobs.merge(recipe, str(HOME / name), str(HOME / "merging" / name), "model")
        shutil.copyfile(HOME / "merging" / name / "model.safetensors", HOME / f"merged/{Path(name).stem}.safetensors")

    train(recipe.replace(backup="hf://example/run"), "backed-up", STOPPED_AT)
    for name, content in hub.repositories["example/run"].history[-1].items():
        if not name.startswith("."):
            (HOME / "hub-backup" / name).parent.mkdir(parents=True, exist_ok=True)
            (HOME / "hub-backup" / name).write_bytes(content)
    return {"full": full_run.losses, "lora": lora_run.losses}


def move_to(folder: Path) -> None:
    from nbmem.files import sha256

    for name in ("base", "data", "adapter", "merged", "hub-backup", "runs/full", "runs/lora"):
        left_out = shutil.ignore_patterns("*.png", ".lock", "worker.log", ".nbmem-reserve")
        shutil.copytree(HOME / name, folder / name, ignore=left_out)
    shutil.copyfile(HOME / "delta.safetensors", folder / "delta.safetensors")
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace(str(HOME), "/content"))
    for file in folder.rglob("save.json"):
        manifest = json.loads(file.read_text())
        manifest["sha256"] = {name: sha256(file.with_name(name)) for name in manifest["sha256"]}
        file.write_text(json.dumps(manifest, indent=1))


def main(target: Path) -> None:
    from tests.services import TOKEN, serving_hub

    socket.gethostname = lambda: "colab"
    with pytest.MonkeyPatch.context() as patch, serving_hub(HOME / "hub", patch) as hub:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("NBMEM_CACHE", str(HOME / "cache"))
        write_model_and_data()
        hub.models[MODEL] = HOME / "base"
        losses = write_runs(hub)
    move_to(target)
    (target / "expected.json").write_text(json.dumps(losses, indent=1))
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
