"""Only nbmem/memory/patches.py changes other libraries. Each patch fits its target, and comes off again."""

import ast
import inspect
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from transformers.models.llama import modeling_llama

import nbmem
from nbmem.memory import patches

PACKAGE = Path(nbmem.__file__).parent

# Each patch, entered as the product does, with what it replaces. A function's entry names its first parameters, as far
# as the replacement relies on them. None stands for a value, or for a built-in function that has no signature.
PATCHES = {
    "after_each_resize": (lambda: patches.after_each_resize(print), {"resize_": None}),
    "without_dispatch_to_modes": (lambda: patches.without_dispatch_to_modes(F), {"has_torch_function": None}),
    "counting_generator_states": (patches.counting_generator_states, {"get_rng_state": ""}),
    "meta_autocast_on_the_cpus_switch": (patches.meta_autocast_on_the_cpus_switch, {"__init__": "self device_type"}),
    "fake_ranks": (
        lambda: patches.fake_ranks(2),
        {"_get_device_from_mesh": "mesh", "_validate_no_meta_params": "self", "__call__": "self output_tensor"},
    ),
    "cuda_autocast_on_the_cpus_switch": (
        lambda: patches.cuda_autocast_on_the_cpus_switch(print),
        {
            "__init__": "self device_type dtype",
            "is_autocast_enabled": None,
            "get_autocast_dtype": None,
            "clear_autocast_cache": None,
        },
    ),
    "optimizers_on_meta": (
        lambda: patches.optimizers_on_meta(as_on_a_gpu=True),
        {
            "amp_definitely_not_available": "",
            "_maybe_opt_step": "self optimizer optimizer_state",
            "_get_fused_kernels_supported_devices": "",
            "_get_foreach_kernels_supported_devices": "",
        },
    ),
    "before_each_conversion": (lambda: patches.before_each_conversion(print), {"_apply": "self fn"}),
    "from_pretrained_by": (
        lambda: patches.from_pretrained_by(transformers.PreTrainedModel, print),
        {"from_pretrained": "pretrained_model_name_or_path"},
    ),
    "from_pretrained_by, in diffusers": (
        lambda: patches.from_pretrained_by(diffusers.ModelMixin, print),
        {"from_pretrained": "pretrained_model_name_or_path"},
    ),
    "function_replaced": (
        lambda: patches.function_replaced(modeling_llama, "apply_rotary_pos_emb", print),
        {"apply_rotary_pos_emb": None},  # It is probed before it is replaced.
    ),
    "accelerator_redirected": (
        lambda: patches.accelerator_redirected(Accelerator(cpu=True), print, print),
        {"backward": "loss", "clip_grad_norm_": "parameters max_norm", "device_placement": None},
    ),
}
TESTED_APART = {"bitsandbytes", "without_hub_kernels", "deepspeed_without_shared_memory_op"}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_finds_the_targets_that_it_was_written_for_and_leaves_them_as_they_were(name, monkeypatch):
    enter, expected = PATCHES[name]
    replaced = patches._replaced
    targets = []

    def note_and_replace(owner, attribute, replacement):
        targets.append((owner, attribute, getattr(owner, attribute), vars(owner).get(attribute)))
        return replaced(owner, attribute, replacement)

    monkeypatch.setattr(patches, "_replaced", note_and_replace)
    with pytest.raises(KeyboardInterrupt), enter():
        assert all(vars(owner)[attribute] is not stored for owner, attribute, _, stored in targets)
        raise KeyboardInterrupt

    assert {attribute for _, attribute, _, _ in targets} == expected.keys()
    for owner, attribute, original, stored in targets:
        assert vars(owner).get(attribute) is stored
        if expected[attribute] is not None:
            wanted = expected[attribute].split()
            found = list(inspect.signature(original).parameters)
            assert (found[: len(wanted)] if wanted else found) == wanted, attribute
    assert not hasattr(torch, "meta") and not torch.distributed.is_initialized()


def test_every_patch_is_tested():
    functions = inspect.getmembers(patches, lambda one: getattr(one, "__module__", None) == patches.__name__)
    public = {name for name, _ in functions if not name.startswith("_")}
    assert public == {name.partition(",")[0] for name in PATCHES} | TESTED_APART


def test_a_target_that_has_gone_is_an_error(monkeypatch):
    monkeypatch.delattr(torch.amp.GradScaler, "_maybe_opt_step")
    with pytest.raises(AttributeError, match="_maybe_opt_step"), patches.optimizers_on_meta(as_on_a_gpu=True):
        pass


def test_functions_that_the_emulation_stays_on_in_still_ask_before_they_dispatch():
    for function in (torch.autograd.backward, F.multi_head_attention_forward):
        assert "has_torch_function" in function.__code__.co_names


def test_hub_kernels_are_hidden_only_for_a_while(monkeypatch):
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    with patches.without_hub_kernels(), pytest.raises(ImportError, match="halted"):
        import kernels  # noqa: F401
    assert "kernels" not in sys.modules


def test_importing_bitsandbytes_hides_no_package_afterwards():
    assert patches.bitsandbytes().__name__ == "bitsandbytes.functional"
    assert sys.modules.get("kernels", "absent") is not None


@pytest.mark.slow
def test_deepspeed_still_lists_the_operation_that_is_kept_from_compiling():
    compatible = pytest.importorskip("deepspeed").ops.__compatible_ops__
    before = dict(compatible)
    with patches.deepspeed_without_shared_memory_op():
        assert compatible["deepspeed_shm_comm"] is False
    assert compatible == before and "deepspeed_shm_comm" in before


def imported_from_libraries(tree):
    """Return the names that a file binds by importing from outside nbmem."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {one.asname or one.name.partition(".")[0] for one in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("nbmem"):
            names |= {one.asname or one.name for one in node.names}
    return names - {"nbmem"}


def root_name(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


# What these libraries mean their users to assign to.
PUBLIC_SWITCHES = "os.environ", "sys.stdout", "sys.stderr", "sys.excepthook", "torch.backends.", "matplotlib.rcParams"


def patches_in(source):
    """Return the code in this source that reaches into another library."""
    tree = ast.parse(source)
    libraries = imported_from_libraries(tree)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_patch = any(word in ast.unparse(node) for word in ("unittest", "contextvars", "_replaced"))
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            is_in_library = root_name(node) in libraries and not ast.unparse(node).startswith(PUBLIC_SWITCHES)
            is_patch = is_in_library or getattr(node, "attr", None) == "__class__"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            is_patch = root_name(node.args[0]) in libraries
        else:
            is_patch = False
        if is_patch:
            found.append(ast.unparse(node))
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from unittest import mock",
        "from contextvars import ContextVar",
        "layer.__class__ = Other",
        "import torch.nn.functional as F; F.linear = ours",
        "from torch import nn; setattr(nn.Module, 'to', ours)",
        "import sys; sys.modules['kernels'] = None",
    ],
)
def test_the_search_for_patches_finds_each_kind(source):
    assert len(patches_in(source)) == 1


def test_no_other_file_patches():
    files = [file for file in PACKAGE.rglob("*.py") if file != Path(patches.__file__)]
    found = {str(file.relative_to(PACKAGE)): patches_in(file.read_text()) for file in files}
    assert {name: lines for name, lines in found.items() if lines} == {}
