"""The forecast of a step's time on a T4, against published ones: python -m benchmarks.step_times

Those are of other programs, at the nearest settings that nbmem has.
"""

import json
import tempfile
from pathlib import Path

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.worker.jobs import forecast

TINY_LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000, "hidden_size": 2048},
    **{"intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4},
    "max_position_embeddings": 4096,
}
USUAL = {"precision": "fp16-mixed", "step_in_backward": False, "offload": "off", "random_weights": True}


def cases(tiny_llama: Path) -> list[tuple[str, Recipe, float]]:
    """Each with its published seconds."""
    one_by_one = USUAL | {"batch_size": 4, "micro_batch_size": 1, "checkpointing": "blocks"}
    flux = Recipe("flux.1-dev", lora=4, train="*.to_q,*.to_k,*.to_v,*.to_out.0", frozen_precision="nf4", **one_by_one)
    llama = Recipe(
        tiny_llama, lora=32, frozen_precision="nf4", batch_size=8, micro_batch_size=2, checkpointing="off", **USUAL
    )
    return [
        # huggingface/blog flux-qlora.md: 700 steps in about 4 hours.
        ("Flux", flux.replace(options={"resolution": "768x512", "text_tokens": 77}), 4 * 3600 / 700),
        # unslothai/notebooks nb/TinyLlama_(1.1B)-Alpaca.ipynb: 3,000 packed sequences.
        ("TinyLlama", llama.replace(options={"max_tokens": 4096}), 5034.6 / (3000 / 8)),
        # unslothai/notebooks nb/Whisper.ipynb: 60 steps, with a validation after every fifth.
        ("whisper-large-v3", Recipe("whisper-large-v3", lora=64, train="*.q_proj,*.v_proj", **one_by_one), 422.5 / 60),
    ]


def row(name: str, recipe: Recipe, published_s: float) -> list[str]:
    seconds = forecast(recipe, hardware.find("t4")).plan.seconds_per_step
    return [name, f"{published_s:.1f}", f"{seconds:.1f}", f"{seconds / published_s - 1:+.0%}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY_LLAMA))
        harness.print_table(
            ["run", "published, s", "forecast, s", "off by"], (row(*case) for case in cases(Path(folder)))
        )
