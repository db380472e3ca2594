"""GGUF exports in llama.cpp and in Ollama, against transformers. .ci/full gets both from conda-forge."""

import contextlib
import copy
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from nbmem import Recipe, hardware
from nbmem.models.family import load_family
from nbmem.models.language import tiny_types
from nbmem.models.language.gguf_export import layouts, vocabulary, writer
from nbmem.models.language.vision import tiny as vision_tiny
from nbmem.questions import Asker
from nbmem.runs.folder import RunFolder
from nbmem.training.export import export
from nbmem.training.weights import stored_tensors
from nbmem.worker import jobs
from nbmem.worker.trained import TrainedRun, find_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")]

TEXT = "It's 1234567 o'clock,  WE'LL say:\n\n   42 (camelCase HTTPServer)\t/a/b. नमस्ते 你好，世界！ café 🙂\n"
PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs home."  # Longer than any tiny window.
ANSWER_TOKENS = 24
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL_ROPE |= {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL = tiny_types.CONFIGS["mistral3"]["text_config"] | {"max_position_embeddings": 256}
ONLY_WITH_A_PROCESSOR = ("idefics3", "qwen3_vl")
CASES = {name: (name, config) for name, config in tiny_types.CONFIGS.items()} | {
    **{name: (name, vision_tiny.CONFIGS[name]) for name in ONLY_WITH_A_PROCESSOR},
    "qwen2": ("qwen2", tiny_types.CONFIGS["llama"]),
    "llama 3": ("llama", tiny_types.CONFIGS["llama"] | {"rope_parameters": LLAMA_3_ROPE}),
    "ministral past its first context": (
        "mistral3",
        tiny_types.CONFIGS["mistral3"] | {"text_config": MINISTRAL | {"rope_parameters": MINISTRAL_ROPE}},
    ),
}


def llama(program, file, *arguments):
    done = subprocess.run([program, "-m", file, *arguments], capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


def tokens_of(file, text):
    (file.parent / "text").write_text(text)
    return json.loads(
        llama("llama-tokenize", file, "-f", file.parent / "text", "--ids", "--no-escape", "--log-disable")
    )


def logits_of(file, prompt):
    """Return the prompt's tokens, and the logits after the last."""
    exactly = ["-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama("llama-debug", file, "-p", prompt, *exactly, "--save-logits", "--logits-output-dir", file.parent)
    ids = np.fromfile(file.with_name(f"llamacpp-{file.stem}-tokens.bin"), np.int32)
    return ids.tolist(), torch.from_numpy(np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32))


def with_telling_weights(model_type, config):
    """Return a tiny model in which every tensor, each norm included, changes the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config))
    has_towers = config.get_text_config() is not config
    auto_class = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config).eval()
    for name, tensor in stored_tensors(model.get_decoder()).items():
        if tensor.ndim == 1:
            tensor.data += 0.2 * torch.randn_like(tensor)
        else:
            tensor.data.normal_(std=tensor.shape[-1] ** -0.5)
        if model_type.startswith("gemma4") and "q_norm" in name:
            tensor.data /= 4  # Gemma does not scale its scores, and sharp attention magnifies Q8_0's rounding.
    return model


def gguf_of(model, tokenizer, folder):
    if model.config.model_type in ONLY_WITH_A_PROCESSOR:
        vision_tiny.write_tiny_model(folder / "base", model.config.model_type)
    model.save_pretrained(folder / "base")
    if model.config.model_type not in ONLY_WITH_A_PROCESSOR:
        tokenizer.save_pretrained(folder / "base")
    save_file({name: tensor.data for name, tensor in stored_tensors(model).items()}, folder / "trained.safetensors")
    recipe = Recipe(folder / "base")
    family = load_family(recipe)
    family.task.setup([])
    return export(family, recipe, [folder / "trained.safetensors"], folder / "model.gguf", "gguf")


def logit_error(model, tokenizer, folder):
    """Return the distance of llama.cpp's logits from transformers', as a share of their size."""
    ids, logits = logits_of(gguf_of(model, tokenizer, folder), PROMPT)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder / "base")(PROMPT).input_ids
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids])).logits[0, -1]
    return float((logits - expected).norm() / expected.norm())


def without_quantization(monkeypatch):
    """In a tiny random model Q8_0's own rounding is several percent, which would hide a small mistake."""
    monkeypatch.setattr(writer._Entry, "type", gguf.GGMLQuantizationType.F32)


@pytest.mark.parametrize("case", CASES)
def test_a_tiny_model_of_each_type_has_transformers_logits(case, tmp_path, monkeypatch):
    model, tokenizer = with_telling_weights(*CASES[case]), tiny_types.tiny_tokenizer()
    error = logit_error(model, tokenizer, tmp_path / "q8_0")
    without_quantization(monkeypatch)
    exact_error = logit_error(model, tokenizer, tmp_path / "f32")
    print(f"{case}: {error:.1%} in Q8_0, {exact_error:.4%} in F32")
    assert error < 0.15 and exact_error < 0.002


@pytest.mark.parametrize(
    ("case", "layout", "method", "fault"),
    [
        ("llama", layouts.Llama, "conversion", lambda self, name: None),
        ("llama 3", layouts.Llama, "extra_tensors", lambda self: {}),
        ("qwen3_5_text", layouts.Qwen35, "_value_heads_in_turns", lambda self: torch.arange(4)),
    ],
)
def test_a_wrong_layout_would_be_noticed(case, layout, method, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, method, fault)
    without_quantization(monkeypatch)
    assert logit_error(with_telling_weights(*CASES[case]), tiny_types.tiny_tokenizer(), tmp_path) > 0.02


def trained_tokenizer(rule):
    """Return a tokenizer with merges, which splits text by one of llama.cpp's rules or as Gemma does."""
    split = tokenizers.pre_tokenizers
    core = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=rule == "gemma4"))
    if rule == "gemma4":
        core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        core.train_from_iterator(TEXT[:60].split(), tokenizers.trainers.BpeTrainer(vocab_size=100, show_progress=False))
        stated = json.loads(core.to_str())
        for token in ["▁", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]:
            stated["model"]["vocab"].setdefault(token, len(stated["model"]["vocab"]))
        core = tokenizers.Tokenizer.from_str(json.dumps(stated))
    else:
        patterns = [split.Split(tokenizers.Regex(one), "isolated") for one in vocabulary._SPLITTING_RULES[rule]]
        # Its merges are learned without splitting, so that some would cross a wrong rule's borders.
        core.pre_tokenizer = split.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = split.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
        core.train_from_iterator([TEXT], trainer)
        core.pre_tokenizer = split.Sequence([*patterns, core.pre_tokenizer])
        core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.add_tokens(["<added>"])
    return tokenizer


@pytest.mark.parametrize("rule", [*vocabulary._SPLITTING_RULES, "gemma4"])
def test_each_kind_of_tokenizer_gives_its_own_tokens(rule, tmp_path):
    tokenizer = trained_tokenizer(rule)
    config = tiny_types.CONFIGS["llama"] | {"vocab_size": 384, "eos_token_id": tokenizer.eos_token_id}
    file = gguf_of(with_telling_weights("llama", config), tokenizer, tmp_path)
    text = f"{TEXT}<added> and</s>"
    if rule == "tekken":  # llama.cpp's pattern for it takes no combining mark for a part of a word.
        text = text.replace("नमस्ते", "")
    forced_bos = 1 if rule == "gemma4" else 0
    assert tokens_of(file, text)[forced_bos:] == tokenizer(text).input_ids


@pytest.mark.parametrize(("model_type", "lora"), [("llama", 2), ("gemma4", None)])
def test_a_run_with_new_tokens_is_the_same_model_at_a_strength(model_type, lora, tiny, train_here, tmp_path):
    """Its GGUF, its export and the model that `predict` loads. Gemma 4 keeps a table on the host."""
    base = tiny_types.write_tiny_model(tmp_path / "base", model_type)
    recipe = tiny("language").replace(model=base, lora=lora, steps=2, lr=1e-2, sample_share=0, replay=0)
    run = train_here(recipe.replace(options={"new_tokens": ["zero and"]}))
    folder = jobs.export(run.folder, None, "last", "model", strength=0.5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, logits = logits_of(Path(jobs.export(run.folder, None, "last", "gguf", strength=0.5)), "Say zero and one")
    assert ids == tokenizer("Say zero and one").input_ids and tokenizer.convert_tokens_to_ids("zero and") in ids

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    files = RunFolder(run.folder)
    saved = find_checkpoint(files, "last").result_files
    with TrainedRun(files).loaded(saved, [], hardware.find("cpu"), strength=0.5) as trainer, trainer.evaluating():
        expected = model(input_ids=torch.tensor([ids])).logits[0, -1]
        torch.testing.assert_close(
            trainer.model(input_ids=torch.tensor([ids])).logits[0, -1], expected, atol=1e-4, rtol=0
        )
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_a_run_on_pictures_exports_its_text_model_and_says_so(train_here, tmp_path):
    run = train_here(vision_tiny.write_tiny(tmp_path, "qwen3_vl").replace(steps=1, sample_share=0))
    notices = []
    file = Path(jobs.export(run.folder, None, "last", "gguf", asker=Asker(notices.append)))
    assert "--mmproj" in notices[0] and "TEMPLATE" in file.with_name("Modelfile").read_text()
    assert logits_of(file, PROMPT)[1].isfinite().all()


# Released weights.


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """Give the GGUF of SmolLM2-135M-Instruct as it was released, and transformers' model and tokenizer."""
    recipe = Recipe("smollm2-135m")
    family = load_family(recipe)
    family.task.setup([])
    file = export(
        family, recipe, family.model.network().weight_files(), tmp_path_factory.mktemp("smollm2") / "gguf", "gguf"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(family.source.hub_id, dtype=torch.float32)
    return file, model, transformers.AutoTokenizer.from_pretrained(family.source.hub_id)


def greedy_answer(model, tokenizer, messages):
    """Return the length of the prompt, and the answer."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = inputs["input_ids"].shape[1]
    written = model.generate(**inputs, do_sample=False, max_new_tokens=ANSWER_TOKENS)[0, length:]
    print(repr(tokenizer.decode(written)))
    return length, tokenizer.decode(written, skip_special_tokens=True)


def test_released_smollm2_has_the_same_tokens_and_the_same_greedy_answer(smollm2):
    file, model, tokenizer = smollm2
    text = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    assert tokens_of(file, text) == tokenizer(text).input_ids
    question = "What is the capital of France?"
    settings = [
        "--jinja",
        "--single-turn",
        "--temp",
        "0",
        "-n",
        str(ANSWER_TOKENS),
        "-t",
        "1",
        "-c",
        "256",
        "--no-display-prompt",
    ]
    answer = llama("llama-completion", file, *settings, "-p", question).replace("[end of text]", "").strip()
    assert answer == greedy_answer(model, tokenizer, [{"role": "user", "content": question}])[1]


@contextlib.contextmanager
def ollama_server(home):
    """Run a server of our own, on a free port of this machine. Give its address and its clients' environment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": address, "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(home / "models")
    with (home / "ollama.log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
    try:
        for _ in range(100):
            if subprocess.run(["ollama", "list"], env=environment, capture_output=True).returncode == 0:
                break
            time.sleep(0.3)
        yield address, environment
    finally:
        server.terminate()
        server.wait()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_takes_the_modelfile_and_prompts_as_training_did(smollm2, tmp_path):
    file, model, tokenizer = smollm2
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    follow_up = [{"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Italy?"}]
    options = {"num_thread": 1, "num_predict": ANSWER_TOKENS}
    with ollama_server(tmp_path) as (address, environment):
        subprocess.run(
            ["ollama", "create", "tuned", "-f", file.with_name("Modelfile")],
            env=environment,
            check=True,
            capture_output=True,
        )
        for messages in (asked, [{"role": "system", "content": "Answer in one sentence."}, *asked, *follow_up]):
            request = {"model": "tuned", "messages": messages, "stream": False, "options": options}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{address}/api/chat", json.dumps(request).encode(), timeout=300) as reply:
                said = json.load(reply)
            assert (said["prompt_eval_count"], said["message"]["content"]) == greedy_answer(model, tokenizer, messages)
