"""A tiny Whisper for tests. It has two layers on each side, hears two seconds, and writes bytes."""

from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)

from nbmem.data.keypad import write_keypad_clips
from nbmem.recipe import Recipe

CONTROL_TOKENS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|sw|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|startoflm|>",
    "<|startofprev|>",
    "<|nospeech|>",
    "<|notimestamps|>",
]
WINDOW_S = 2
FRAMES = 50 * WINDOW_S  # The encoder gives one every 20 ms, and there is a timestamp for each edge of a frame.
MEL_BINS = 16
MOST_TOKENS = 48


def write_tiny(folder: Path) -> Recipe:
    """Write the model and twenty keypad tones, and return a recipe that trains on them."""
    _write_model(folder / "model")
    write_keypad_clips(folder / "data", clips=20, seed=0)
    return Recipe(folder / "model", data=folder / "data", batch_size=4, steps=4, lr=1e-3)


def _write_model(folder: Path) -> None:
    ids = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), *CONTROL_TOKENS])}
    tokenizer = WhisperTokenizer(vocab=ids, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": CONTROL_TOKENS[1:]})
    tokenizer.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=MEL_BINS, chunk_length=WINDOW_S).save_pretrained(folder)

    marker_ids = {
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|endoftext|>"],
        "pad_token_id": ids["<|endoftext|>"],
        "decoder_start_token_id": ids["<|startoftranscript|>"],
    }
    config = WhisperConfig(
        vocab_size=len(ids) + FRAMES + 1,
        num_mel_bins=MEL_BINS,
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=256,
        decoder_ffn_dim=256,
        max_source_positions=FRAMES,
        max_target_positions=MOST_TOKENS,
        begin_suppress_tokens=None,
        **marker_ids,
    )
    WhisperForConditionalGeneration(config).save_pretrained(folder)
    generation = GenerationConfig(
        is_multilingual=True,
        lang_to_id={token: ids[token] for token in ("<|en|>", "<|sw|>")},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        max_length=MOST_TOKENS,
        **marker_ids,
    )
    generation.save_pretrained(folder)
