"""What a Stable Diffusion file says of its noise schedule, and how an export says the same.

A UNet that predicts velocity has the same tensors as one that predicts noise, and diffusers assumes noise.
Trained or sampled as the wrong kind, it gives noise. Tools state the kind in several ways, and all are read here:

| Where | v-prediction | Zero terminal SNR |
|---|---|---|
| An empty marker tensor (ComfyUI) | `v_pred` | `ztsnr` |
| The header (kohya, ModelSpec) | `modelspec.prediction_type`, `ss_v_parameterization` | `ss_zero_terminal_snr` |
| AUTOMATIC1111 | `parameterization` in a .yaml of the same name | an `alphas_cumprod` tensor that ends at 0 |
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile

_SPELLINGS = {
    **dict.fromkeys(("v", "v_pred", "v_prediction", "velocity"), "v_prediction"),
    **dict.fromkeys(("eps", "epsilon"), "epsilon"),
}
_CHOICES = {"v_prediction": "The model predicts velocity.", "epsilon": "The model predicts noise."}
_ZERO_SIGNAL = 1e-6  # The plain schedule's alphas_cumprod ends at 0.005, and AUTOMATIC1111's rescaled one at 5e-8.


@dataclass(frozen=True)
class Schedule:
    """The two properties of the noise schedule that differ among fine-tunes of Stable Diffusion."""

    prediction_type: str | None = None  # None where nothing states it.
    has_zero_terminal_snr: bool = False

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a diffusers scheduler's config."""
        return cls(config.get("prediction_type", "epsilon"), bool(config.get("rescale_betas_zero_snr")))

    @classmethod
    def of_markers(cls, path: Path) -> Self:
        """Read only a file's marker tensors."""
        names = TensorFile(path).specs
        return cls("v_prediction" if "v_pred" in names else None, "ztsnr" in names)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Read all that a file states. A prediction type that nbmem does not know is returned as it is written.

        Any statement of v-prediction counts, because tools write epsilon by default and never write v by mistake.
        """
        file = TensorFile(path)
        words = [file.metadata.get("modelspec.prediction_type"), _parameterization_beside(path)]
        stated = [_SPELLINGS.get(word.strip().lower().replace("-", "_"), word) for word in words if word]
        if "v_pred" in file.specs or _is_true(file.metadata.get("ss_v_parameterization")) or "v_prediction" in stated:
            stated = ["v_prediction"]

        ends_at_zero = "alphas_cumprod" in file.specs and float(file.read("alphas_cumprod")[-1]) < _ZERO_SIGNAL
        is_marked = "ztsnr" in file.specs or _is_true(file.metadata.get("ss_zero_terminal_snr"))
        return cls(stated[0] if stated else None, is_marked or ends_at_zero)

    def require_clear(self, path: Path) -> None:
        """Raise if what a file states leaves its prediction type open."""
        if self.prediction_type not in (None, *_CHOICES):
            doubt = f"states the prediction type {self.prediction_type}, which nbmem does not know for this model"
        elif self.prediction_type is None and self.has_zero_terminal_snr:
            doubt = "has zero terminal SNR, as models that predict velocity have, but does not state what it predicts"
        else:
            return
        raise InputError(f"{path} {doubt}. Set `prediction_type`.", setting="prediction_type", choices=_CHOICES)

    @property
    def markers(self) -> list[str]:
        """The names of the empty tensors that state this schedule."""
        names = []
        if self.prediction_type == "v_prediction":
            names.append("v_pred")
        if self.has_zero_terminal_snr:
            names.append("ztsnr")
        return names

    @property
    def metadata(self) -> dict[str, str]:
        """The entries of a header that state this schedule."""
        is_velocity = self.prediction_type == "v_prediction"
        return {
            "modelspec.prediction_type": "v" if is_velocity else str(self.prediction_type),
            "ss_v_parameterization": str(is_velocity),
            "ss_zero_terminal_snr": str(self.has_zero_terminal_snr),
        }


def _is_true(text: str | None) -> bool:
    return str(text).strip().lower() in ("true", "1")


def _parameterization_beside(path: Path) -> str | None:
    """Return the `parameterization` in the config that AUTOMATIC1111 looks for beside a file, if there is one."""
    config = path.with_suffix(".yaml")
    if not config.is_file():
        return None
    try:
        return str(yaml.safe_load(config.read_bytes())["model"]["params"]["parameterization"])
    except (yaml.YAMLError, KeyError, TypeError):  # It is another kind of file, or leaves the default.
        return None
