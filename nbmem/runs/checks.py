"""What can be refused in a moment, before torch is imported or anything is downloaded."""

import importlib.util

from nbmem import catalog, places
from nbmem.data.examples import Listing
from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.parallel import is_zero
from nbmem.recipe import Recipe
from nbmem.splits import check_patterns


def check_settings(recipe: Recipe, hardware: Hardware) -> None:
    family, source = catalog.find(recipe.model, recipe.random_weights)
    family.read_options(recipe.options)
    if family.parameter_names and recipe.train != "all":
        check_patterns(recipe.train, family.parameter_names(source), family.splits)
    check_precision(with_deepspeed_config(recipe), hardware)


def check_precision(recipe: Recipe, hardware: Hardware) -> None:
    if recipe.precision.startswith("bf16") and not hardware.has_bf16:
        raise InputError(
            f"There is no bf16 on {hardware.title}: it would be emulated, slowly, and attention would fall to a "
            f"kernel that needs far more memory. Use precision={recipe.precision.replace('bf16', 'fp16')}."
        )


def read_data(recipe: Recipe) -> tuple[Listing, Listing | None]:
    """What `data` holds, and `validation_data` if there is any."""
    places.mount_for(recipe.data, recipe.validation_data)
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    options = family.read_options(recipe.options)
    listing = family.read_data(recipe.data, options) if recipe.data else Listing()
    return listing, family.read_data(recipe.validation_data, options) if recipe.validation_data else None


def require_packages(recipe: Recipe) -> None:
    """Those that only training needs, and only with these settings."""
    recipe = with_deepspeed_config(recipe)
    needs = {"deepspeed": f"engine={recipe.engine}"} if is_zero(recipe) else {}
    needs |= {recipe.tracker: f"tracker={recipe.tracker}"} if recipe.tracker != "off" else {}
    for package, setting in needs.items():
        if not importlib.util.find_spec(package):
            raise InputError(f"{setting} needs a package that is not installed. Run `pip install {package}`.")


def require_data(recipe: Recipe) -> None:
    if not recipe.data:
        family, _ = catalog.find(recipe.model, recipe.random_weights)
        raise InputError(f"There is no data to train on. Set `data`. {family.data_help}")
