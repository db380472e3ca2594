"""The command line. Results go to standard output, and progress and errors to standard error."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import nbmem
from nbmem import hardware, settings
from nbmem.api import client, launch
from nbmem.api.checks import require_data
from nbmem.api.run import Run
from nbmem.errors import InputError, RunError, suggest
from nbmem.models import catalog
from nbmem.places import cache_folder, cache_home
from nbmem.recipe import SETTINGS, Recipe
from nbmem.runs import cache, launcher
from nbmem.runs.folder import Extraction, read_record
from nbmem.settings import Setting
from nbmem.ui.terminal import cache_text, listing_text, run_text

Result = tuple[dict[str, Any], str]  # For --json, and for people.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv
    try:
        arguments = _parse(argv)
        values, text = arguments.command(arguments)
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        if as_json and not launcher.is_follower():
            print(json.dumps({"status": "failed", "error": str(error)} | getattr(error, "details", {})))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(values) if as_json else text)
    return 1 if values.get("ok") is False else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="nbmem", description=nbmem.__doc__)
    parser.add_argument("--version", action="version", version=nbmem.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], Result], takes: str = "") -> argparse.ArgumentParser:
        name = command.__name__.lstrip("_")
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        sub.set_defaults(command=command, parser=sub)
        sub.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else.")
        if takes == "folder":
            sub.add_argument("folder", metavar="DIR", help="The run's folder.")
        elif takes == "recipe":
            sub.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="Flags override what it says.")
            _add_flags(sub.add_argument_group("settings"), SETTINGS)
            _add_flags(sub.add_argument_group("options of some models"), catalog.all_options())
        return sub

    add(_demo).add_argument("--out", default="nbmem-demo", metavar="DIR", help="Where the run goes.")
    for sub in (add(_estimate, "recipe"), add(_plan, "recipe")):
        sub.add_argument("--hardware", default="here", metavar="NAME", help=f"One of: {', '.join(hardware.NAMES)}.")
    train = add(_train, "recipe")
    train.add_argument("--out", required=True, metavar="DIR", help="The run's folder.")
    for sub in (train, add(_resume, "folder")):
        sub.add_argument("--force", action="store_true", help="Train against the forecast's advice.")
    add(_data, "recipe")
    add(_sample, "folder").add_argument("inputs", nargs="*", metavar="INPUT", help="Files or prompts to try.")
    add(_compare).add_argument("folders", nargs="+", metavar="DIR", help="The runs' folders.")
    export = add(_export, "folder")
    export.add_argument("--to", metavar="PATH", help="A new path. By default, the model folder of the run.")
    export.add_argument(
        "--save", default="result", help="A kept step, last or best. By default last, or with patience best."
    )
    export.add_argument(
        "--format",
        default="model",
        help="model, trained (those tensors alone), delta (their change, in 4 bits), lora, or a family's own.",
    )
    export.add_argument("--rank", metavar="N", help="Of the adapter that lora extracts from a full run. By default 32.")
    merge = add(_merge, "recipe")
    merge.add_argument("--trained", required=True, metavar="PATH", help="An export as trained, delta or lora.")
    merge.add_argument("--to", required=True, metavar="PATH", help="A new path.")
    merge.add_argument("--format", default="model", help="model, or a family's own.")
    upload = add(_upload, "folder")
    upload.add_argument("--to", required=True, metavar="OWNER/NAME", help="The repository. It is made if need be.")
    upload.add_argument("--public", action="store_true", help="Let anyone see a new repository.")
    add(_cache).add_argument("--prune", action="store_true", help="Free what no unfinished run uses.")
    notebook = add(_notebook)
    notebook.add_argument("name", metavar="NAME", help="Such as quickstart, memory or flux.")
    notebook.add_argument("--out", required=True, metavar="FILE", help="The new notebook.")
    add(_doctor).add_argument("--report", metavar="FILE", help="Also write it all as JSON, to send with a bug report.")

    arguments, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        flags = [flag for flag in arguments.parser._option_string_actions if flag.startswith("--")]
        raise InputError(f"{arguments.parser.prog} has no flag {unknown[0]}. {suggest(unknown[0], flags)}")
    return arguments


def _add_flags(group: Any, declared: dict[str, Setting]) -> None:
    for name, setting in declared.items():
        flag, shown = name.replace("_", "-"), "|".join(setting.choices + ("VALUE",) * bool(setting.parse))
        common = {"dest": f"set_{name}", "default": argparse.SUPPRESS}
        help = setting.help.replace("%", "%%")
        if setting.parse is settings.boolean:
            group.add_argument(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=help, **common)
            group.add_argument(f"--no-{flag}", action="store_false", **common)
        else:
            action = "append" if setting.parse in (settings.texts, settings.patterns, settings.pairs) else "store"
            group.add_argument(f"--{flag}", action=action, metavar=shown, help=help, **common)


def _recipe(arguments: argparse.Namespace) -> Recipe:
    given = {name.removeprefix("set_"): value for name, value in vars(arguments).items() if name.startswith("set_")}
    recipe = Recipe.load(arguments.recipe) if arguments.recipe else Recipe()
    options = {name: given.pop(name) for name in list(given) if name not in SETTINGS}
    # A flag for the length overrides the file's, whichever way that one is stated.
    length = {"steps": None, "epochs": None} if given.keys() & {"steps", "epochs"} else {}
    return recipe.replace(**length | given, options={**recipe.options, **options})


def _trained(recipe: Recipe, out: str, force: bool = False) -> Result:
    if launcher.is_follower():
        sys.exit(launch.follow(recipe, out))
    run = launch.start(recipe, out, force=force)
    try:
        run.watch()
    except RunError as error:
        error.details = run.to_dict()  # type: ignore[attr-defined]
        raise
    return run.to_dict(), run_text(run)


def _demo(arguments: argparse.Namespace) -> Result:
    """Teach whisper-tiny the tones of a telephone keypad."""
    from nbmem.demo import demo_recipe

    return _trained(demo_recipe(cache_folder("demo")), arguments.out)


def _estimate(arguments: argparse.Namespace) -> Result:
    """Forecast the memory and the time of a run."""
    estimate = launch.estimate(_recipe(arguments), arguments.hardware)
    return estimate.to_dict(), repr(estimate)


def _plan(arguments: argparse.Namespace) -> Result:
    """Decide every auto, and print the recipe."""
    estimate = launch.planned(_recipe(arguments), arguments.hardware)
    comments = "".join(f"# {line}\n" for line in [estimate.verdict, *estimate.reasons])
    return estimate.to_dict(), comments + estimate.recipe.to_yaml().rstrip()


def _train(arguments: argparse.Namespace) -> Result:
    """Train. The same command again resumes."""
    return _trained(_recipe(arguments), arguments.out, arguments.force)


def _resume(arguments: argparse.Namespace) -> Result:
    """Go on with a run from its last checkpoint."""
    return _trained(launch.asked_of(arguments.folder), arguments.folder, arguments.force)


def _data(arguments: argparse.Namespace) -> Result:
    """Show what was read from the data, and what was not."""
    recipe = _recipe(arguments)
    require_data(recipe)
    listing, held = launch.listings(recipe)
    values = dataclasses.asdict(listing) | ({"validation": dataclasses.asdict(held)} if held else {})
    return values, "\n\n".join(
        [listing_text("data", listing), *([listing_text("validation_data", held)] if held else [])]
    )


def _sample(arguments: argparse.Namespace) -> Result:
    """Try a run's last checkpoint."""
    samples = Run(arguments.folder).sample(*arguments.inputs)
    return {"samples": [dataclasses.asdict(sample) for sample in samples]}, "\n".join(map(str, samples))


def _compare(arguments: argparse.Namespace) -> Result:
    """Show runs side by side."""
    comparison = nbmem.compare(*arguments.folders)
    return comparison.to_dict(), repr(comparison)


def _export(arguments: argparse.Namespace) -> Result:
    """Write a kept checkpoint for other libraries to load."""
    path = Run(arguments.folder).export(arguments.to, save=arguments.save, format=arguments.format, rank=arguments.rank)
    kept = read_record(Extraction, path / Extraction.NAME)
    return {"model": str(path)} | (vars(kept) | {"kept_gain": kept.kept_gain} if kept else {}), str(path)


def _merge(arguments: argparse.Namespace) -> Result:
    """Put trained tensors, a delta or an adapter back into the model that they came from."""
    if not Path(arguments.trained).exists():
        raise InputError(f"{arguments.trained} is no file. Name an export in the format trained, delta or lora.")
    if Path(arguments.to).exists():
        raise InputError(f"{arguments.to} exists already. Name a new path, so that nothing is overwritten.")
    names = {name: getattr(arguments, name) for name in ("trained", "to", "format")}
    path = client.ask_once("merge", recipe=_recipe(arguments), **names)
    return {"model": path}, path


def _upload(arguments: argparse.Namespace) -> Result:
    """Send a run's model to the Hugging Face Hub."""
    url = Run(arguments.folder).upload(arguments.to, public=arguments.public)
    return {"url": url}, url


def _cache(arguments: argparse.Namespace) -> Result:
    """Show what nbmem's cache holds."""
    freed_bytes = sum(entry.size_bytes for entry in cache.prune()) if arguments.prune else None
    entries = cache.entries()
    listed = [vars(entry) | {"path": str(entry.path)} for entry in entries]
    values = {"folder": str(cache_home()), "entries": listed, "freed_bytes": freed_bytes or 0}
    return values, cache_text(entries, freed_bytes)


def _notebook(arguments: argparse.Namespace) -> Result:
    """Write a tutorial that carries nbmem inside it."""
    from nbmem.tutorials.packing import write_self_contained

    path = write_self_contained(arguments.name, Path(arguments.out))
    return {"notebook": str(path)}, str(path)


def _doctor(arguments: argparse.Namespace) -> Result:
    """Measure this machine, and check each technique on it."""
    report = nbmem.doctor(arguments.report)
    return report.to_dict(), repr(report)
