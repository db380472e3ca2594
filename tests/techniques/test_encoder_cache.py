import shutil

import pytest
import soundfile

from nbmem.training import encoding


def test_a_cached_encoder_gives_the_same_loss_and_is_not_in_memory(two_steps):
    resident, cached = (two_steps("whisper", train="decoder", encoders=one) for one in ("resident", "cache"))
    assert cached.losses == pytest.approx(resident.losses, rel=1e-5)
    encoder_bytes = sum(weight.nbytes for name, weight in resident.weights.items() if ".encoder." in name)
    assert resident.peak["weights"] - cached.peak["weights"] == encoder_bytes


def test_only_what_changed_is_encoded_again(tiny, train_here, tmp_path, monkeypatch):
    encoded = []
    encode = encoding.LoadedEncoder.encode

    def count_and_encode(encoder, *arguments):
        if not encoder._device.dry:
            encoded.append(arguments)
        return encode(encoder, *arguments)

    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(encoding.LoadedEncoder, "encode", count_and_encode)
    data = shutil.copytree(tiny("whisper").data, tmp_path / "data")
    recipe = tiny("whisper").replace(data=data, train="decoder", batch_size=19, steps=1)

    def count(recipe, **options):
        encoded.clear()
        train_here(recipe, **options)
        return len(encoded)

    assert count(recipe, should_stop=lambda: len(encoded) == 7) == 7
    assert count(recipe) == 13
    soundfile.write(data / "press-003.wav", soundfile.read(data / "press-003.wav")[0] / 2, 16000)
    assert count(recipe.replace(data=data.rename(tmp_path / "moved"))) == 1
    assert count(recipe.replace(data=tmp_path / "moved", precision="bf16-mixed")) == 20
    name = next((tmp_path / "cache/encoded").rglob("*.safetensors")).name
    for entry in (tmp_path / "cache/encoded").rglob(name):  # Of one example, in both precisions.
        entry.write_bytes(entry.read_bytes()[:100])
    assert count(recipe.replace(data=tmp_path / "moved")) == 1
