"""Lets a user's code build and load its models inside a dry run, with no weights read and none of theirs erased."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook

from nbmem.errors import InputError
from nbmem.memory import patches
from nbmem.memory.dry_tracker import META
from nbmem.memory.tracker import Meter

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_ABOUT_WEIGHT_FILES = "disable_mmap", "ignore_mismatched_sizes", "low_cpu_mem_usage", "use_safetensors", "variant"


@contextlib.contextmanager
def models_without_data(meter: Meter) -> Iterator[None]:
    """Make models that are built or loaded inside hold no data. `from_pretrained` then reads only the config."""
    building = _Building(meter)
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_parameter_registration_hook(building.on_new_parameter))
        stack.enter_context(register_module_forward_pre_hook(building.on_forward))
        stack.enter_context(patches.before_each_conversion(building.check_conversion))
        # A library that is not in use is not imported for this.
        if "transformers" in sys.modules:
            transformers = sys.modules["transformers"]
            stack.enter_context(patches.from_pretrained_by(transformers.PreTrainedModel, _load_transformers_model))
        if "diffusers" in sys.modules:
            diffusers = sys.modules["diffusers"]
            stack.enter_context(patches.from_pretrained_by(diffusers.ModelMixin, _load_diffusers_model))
            stack.enter_context(patches.from_pretrained_by(diffusers.DiffusionPipeline, _refuse_pipeline))
        yield


class _Building:
    """Follows a script through building its models, which ends at the first forward pass."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._built_here = weakref.WeakSet[nn.Module]()
        self._is_over = False

    def on_new_parameter(self, module: nn.Module, _: str, weight: nn.Parameter) -> Any:
        """Move to `meta` a parameter that ignored the default device, as one made by `torch.Tensor([1])` does."""
        self._built_here.add(module)
        if not self._is_over and not weight.is_meta and type(weight) is nn.Parameter:
            return nn.Parameter(weight.to(META), weight.requires_grad)
        return weight

    def on_forward(self, *_: Any) -> None:
        """Forget the peak so far. A real script builds its models on the host, where that costs the GPU nothing."""
        if not self._is_over:
            self._is_over = True
            self._meter.take_peak()

    def check_conversion(self, module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        """Raise if moving this module would erase real weights, or take a model out of the dry run."""
        has_real_weights = any(not weight.is_meta for weight in module.parameters(recurse=False))
        if has_real_weights and module not in self._built_here:
            raise InputError(
                "This model was built outside `dry_run`, and moving it in would erase its weights. "
                "Build it, or call `from_pretrained`, inside the `with` block."
            )
        if not self._is_over and not change(torch.empty(0, device=META)).is_meta:
            raise InputError(
                "Moving the model to the CPU takes it out of the dry run. Move it and its inputs to `memory.device`."
            )


def _load_transformers_model(model_class: Any, pretrained_model_name_or_path: Any, **options: Any) -> nn.Module:
    """Stand in for transformers' `from_pretrained`."""
    dtype = _take_loading_options(options)
    config = options.pop("config", None)
    kernels = _take(options, "attn_implementation", "experts_implementation")
    if isinstance(config, sys.modules["transformers"].PreTrainedConfig):
        _take(options, *_HUB_OPTIONS)
    else:
        source = config or pretrained_model_name_or_path
        config, options = model_class.config_class.from_pretrained(source, return_unused_kwargs=True, **options)
    _refuse_quantized(getattr(config, "quantization_config", None))
    own_options = _take(options, *inspect.signature(model_class.__init__).parameters)
    model = model_class._from_config(config, dtype=dtype or config.dtype, **kernels, **own_options)

    fp32_layers = list(model._keep_in_fp32_modules_strict or ())
    if model.dtype == torch.float16:
        fp32_layers += model._keep_in_fp32_modules or ()
    return _as_loaded(model, fp32_layers)


def _load_diffusers_model(model_class: Any, pretrained_model_name_or_path: Any, **options: Any) -> nn.Module:
    """Stand in for diffusers' `from_pretrained`."""
    dtype = _take_loading_options(options)
    config = model_class.load_config(pretrained_model_name_or_path, **_take(options, *_HUB_OPTIONS))
    _refuse_quantized(config.get("quantization_config"))
    model = nn.Module.to(model_class.from_config(config, **options), dtype or torch.float32)
    return _as_loaded(model, model_class._keep_in_fp32_modules or [])


def _refuse_pipeline(*_: Any, **__: Any) -> None:
    raise InputError(
        "A pipeline would download all its weights. Inside `dry_run`, load the parts that you need, "
        'as in `UNet2DConditionModel.from_pretrained(name, subfolder="unet")`, which reads only the config.'
    )


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these options where they are given, and return them."""
    return {name: options.pop(name) for name in names if name in options}


def _take_loading_options(options: dict[str, Any]) -> Any:
    """Remove all the options that say how weights are loaded, and return the dtype that they ask for, if any."""
    _refuse_quantized(options.pop("quantization_config", None))
    device_map = options.pop("device_map", None)
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if any(str(place) in ("cpu", "disk") for place in places):
        raise InputError("`dry_run` puts the whole model on the GPU. Leave out `device_map`.")
    _take(options, *_ABOUT_WEIGHT_FILES)
    for dtype in _take(options, "dtype", "torch_dtype").values():
        if dtype not in (None, "auto"):
            return dtype
    return None


def _refuse_quantized(quantization: Any) -> None:
    if quantization is not None:
        raise InputError(
            "`dry_run` cannot load a quantized model. Load the unquantized one without `quantization_config`, "
            "and give it to `nbmem.prepare` with `frozen_precision=nf4` or int8."
        )


def _as_loaded(model: nn.Module, fp32_layers: list[str]) -> nn.Module:
    """Return the model as its library would have left it: in eval mode, and with the layers of these names in fp32."""
    for name, weight in model.named_parameters():
        if any(f".{layer}." in f".{name}." for layer in fp32_layers):
            weight.data = weight.data.float()
    return model.eval()
