"""GGUF exports as the gguf package reads them. test_gguf_in_llama_cpp.py runs them."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from nbmem import InputError
from nbmem.memory import tensor_files
from nbmem.models.family import load_family
from nbmem.models.language.gguf_export import templates
from nbmem.models.language.template import ChatTemplate, DataTraits
from nbmem.models.language.tokens import byte_tokenizer
from nbmem.training.export import export
from nbmem.training.formats import formats_for


def export_base(recipe, to):
    family = load_family(recipe)
    family.task.setup([])
    return export(family, recipe, [Path(recipe.model, "model.safetensors")], to, "gguf")


@pytest.fixture
def with_own_copy(tiny, tmp_path):
    recipe = tiny("language")
    return recipe.replace(model=shutil.copytree(recipe.model, tmp_path / "base"))


def test_a_gguf_holds_the_weights_the_tokens_and_the_template(tiny, tmp_path, tmp_path_factory, monkeypatch):
    recipe = tiny("language")
    assert "gguf" in formats_for(recipe)
    monkeypatch.setattr(tensor_files, "SLICE_BYTES", 2**14)
    folder = tmp_path_factory.mktemp("export") / "sums"
    file = export_base(recipe, folder)
    assert file == folder / "model.gguf"

    reader = gguf.GGUFReader(file)
    written = {one.name: gguf.dequantize(one.data, one.tensor_type) for one in reader.tensors}
    stored = load_file(Path(recipe.model, "model.safetensors"))
    assert len(written) == len(stored) and "output.weight" not in written
    assert {one.tensor_type.name for one in reader.tensors if len(one.shape) == 2} == {"Q8_0"}
    for name, own in [("token_embd", "embed_tokens"), ("blk.3.ffn_down", "layers.3.mlp.down_proj")]:
        weight = stored[f"model.{own}.weight"]
        np.testing.assert_allclose(written[f"{name}.weight"], weight, atol=np.abs(weight).max() / 200)
    keys = stored["model.layers.0.self_attn.k_proj.weight"]
    np.testing.assert_allclose(written["blk.0.attn_k.weight"][[0, 1, 2, 17]], keys[[0, 8, 1, 24]], atol=1e-3)

    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
    assert reader.fields["tokenizer.ggml.tokens"].contents() == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert reader.fields["tokenizer.ggml.eot_token_id"].contents() == tokenizer.convert_tokens_to_ids("<|end|>")
    assert reader.fields["tokenizer.chat_template"].contents().endswith(tokenizer.chat_template)
    modelfile = (file.parent / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\nTEMPLATE ") and 'PARAMETER stop "<|end|>"\n' in modelfile

    # Named as a file, it goes among the user's own, and replaces none.
    (tmp_path / "Modelfile").write_text("mine")
    assert export_base(recipe, tmp_path / "my sums.gguf") == tmp_path / "my sums.gguf"
    assert {one.name for one in tmp_path.iterdir()} == {"Modelfile", "my sums.gguf", "my sums.Modelfile"}
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "my sums.Modelfile").read_text().startswith('FROM "./my sums.gguf"\n')


def test_another_architecture_is_pointed_to_the_converter(with_own_copy, tmp_path):
    config = transformers.PhiConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config.vocab_size, config.eos_token_id = 288, 256
    transformers.PhiForCausalLM(config).save_pretrained(with_own_copy.model)
    assert "gguf" not in formats_for(with_own_copy)
    with pytest.raises(InputError, match=r"architecture is phi\. .*convert_hf_to_gguf\.py"):
        export_base(with_own_copy, tmp_path / "phi")
    assert [one.name for one in tmp_path.iterdir()] == ["base"]


def test_an_unknown_way_to_split_text_is_refused(with_own_copy, tmp_path):
    file = Path(with_own_copy.model, "tokenizer.json")
    stated = json.loads(file.read_text())
    stated["pre_tokenizer"]["add_prefix_space"] = True
    file.write_text(json.dumps(stated))
    with pytest.raises(InputError, match="splits text by a rule that nbmem does not know"):
        export_base(with_own_copy, tmp_path / "model.gguf")
    assert [one.name for one in tmp_path.iterdir()] == ["base"]


def released_template(name):
    trl = pytest.importorskip("trl")
    tokenizer = byte_tokenizer("</s>", "<s>")
    tokenizer.bos_token = "<s>"
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    return tokenizer, ChatTemplate(tokenizer, DataTraits(), len(tokenizer))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "llama3_1", "llama3_2", "lfm2_2_5", "gemma4"])
def test_the_catalogs_templates_have_a_form_for_ollama(name):
    frame = templates.Frame.of(released_template(name)[1])
    assert frame and "<s>" not in frame.go_template(added_bos="<s>")
    assert ("You are a helpful AI assistant named SmolLM" in frame.opening) == (name == "smollm2")
    assert frame.closing.endswith("<think>\n\n</think>\n\n") == name.startswith("qwen")


def test_a_template_that_moves_the_system_prompt_has_none():
    assert templates.Frame.of(released_template("mistral_7b_v0_3")[1]) is None


def test_a_model_that_was_trained_not_to_think_is_not_asked_to():
    """Ollama and llama.cpp pass enable_thinking=true by default."""
    tokenizer, template = released_template("qwen3")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}],
        chat_template=templates.jinja_template(template),
        enable_thinking=True,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
