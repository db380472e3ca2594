"""The command line. Results go to standard output, and progress and errors to standard error.

Each command is one function here, named as the command is, and its docstring is its help. It returns its result both
for `--json` and as text.
"""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import nbmem
from nbmem import data_sets, hardware, settings
from nbmem.api import client, launch
from nbmem.api.checks import require_data
from nbmem.api.run import Run
from nbmem.errors import InputError, RunError, suggest
from nbmem.metrics import METRICS
from nbmem.models import catalog
from nbmem.places import cache_folder, cache_home
from nbmem.recipe import SETTINGS, Recipe
from nbmem.runs import cache, launcher
from nbmem.runs.folder import Extraction, read_record
from nbmem.settings import Setting
from nbmem.training.formats import STRENGTH, all_formats
from nbmem.ui.terminal import cache_text, listing_text, run_text

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_SETTING_PREFIX = "set_"  # Keeps the flags of settings apart from a command's own, such as `--format`.


class Result(NamedTuple):
    """What a command prints."""

    values: dict[str, Any]  # With `--json`.
    text: str


class _RunFailed(RunError):
    """A run's failure, with its summary for `--json`."""

    def __init__(self, error: RunError, run: Run) -> None:
        super().__init__(str(error))
        self.summary = run.to_dict()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv
    try:
        arguments = _parse(argv)
        result = arguments.command(arguments)
    except (InputError, RunError) as error:
        _print_failure(error, as_json)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    print(json.dumps(result.values) if as_json else result.text)
    has_failed_check = result.values.get("ok") is False
    return EXIT_FAILED if has_failed_check else 0


def _print_failure(error: InputError | RunError, as_json: bool) -> None:
    values = {"status": "failed", "error": str(error)}
    print(error, file=sys.stderr)
    if isinstance(error, InputError):
        values |= error.question()
        for value, meaning in error.choices.items():
            print(f"  {_flag(error.setting or '')} {shlex.quote(value)}  {meaning}", file=sys.stderr)
    if isinstance(error, _RunFailed):
        values |= error.summary
    if as_json and not launcher.is_follower():
        print(json.dumps(values))


# The flags.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise as for any other bad input, where argparse would print its usage and exit."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    arguments, unknown = _build_parser().parse_known_args(argv or ["--help"])
    if unknown:
        flags = [flag for flag in arguments.parser._option_string_actions if flag.startswith("--")]
        raise InputError(f"{arguments.parser.prog} has no flag {unknown[0]}. {suggest(unknown[0], flags)}")
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nbmem", description=nbmem.__doc__)
    parser.add_argument("--version", action="version", version=nbmem.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], Result]) -> argparse.ArgumentParser:
        name = command.__name__.lstrip("_")
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        sub.set_defaults(command=command, parser=sub)
        sub.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else.")
        return sub

    add(_demo).add_argument("--out", default="nbmem-demo", metavar="DIR", help="Where the run goes.")

    for command in (_estimate, _plan):
        forecast = _with_recipe(add(command))
        names = ", ".join(hardware.NAMES)
        forecast.add_argument("--hardware", default="here", metavar="NAME", help=f"One of: {names}.")

    train = _with_recipe(add(_train))
    train.add_argument("--out", required=True, metavar="DIR", help="The run's folder.")
    resume = _with_run(add(_resume))
    for sub in (train, resume):
        sub.add_argument("--force", action="store_true", help="Train against the forecast's advice.")

    _with_recipe(add(_data))
    evaluate = _with_run(add(_evaluate))
    evaluate.add_argument(
        "data", nargs="?", metavar="DATA", help="Labelled data. By default the run's validation data."
    )
    evaluate.add_argument(
        "--metric",
        action="append",
        metavar="NAME",
        help=f"One of: {', '.join(METRICS)}. It may be repeated, and the first decides. By default it suits the data.",
    )
    sample = _with_run(add(_sample))
    sample.add_argument("inputs", nargs="*", metavar="INPUT", help="Files or prompts to try, or a file of prompts.")
    predict = _with_run(add(_predict))
    predict.add_argument("inputs", metavar="INPUT", help="A folder, a table, a .txt file of prompts, or one file.")
    predict.add_argument(
        "--to",
        metavar="FILE",
        help="A new .csv, .tsv or .jsonl file. For speech also .srt, or a folder for an SRT file of each recording. "
        "By default, a CSV in the run's folder.",
    )
    predict.add_argument("--columns", action="append", metavar="NAME=ROLE", help="The roles of a table's columns.")
    predict.add_argument("--encoding", metavar="NAME", help="Of an input that is not Unicode. By default, detected.")
    add(_compare).add_argument("folders", nargs="+", metavar="DIR", help="The runs' folders.")

    formats = " ".join(f"{name}: {one.help}" for name, one in all_formats().items())
    export = _with_run(add(_export))
    export.add_argument("--to", metavar="PATH", help="A new path. By default, a place in the run's folder.")
    export.add_argument("--save", default="result", help="A kept step, last or best. By default the run's result.")
    export.add_argument("--format", default="model", help=formats)
    export.add_argument("--rank", metavar="N", help="Of the adapter that lora extracts from a full run. By default 32.")

    merge = _with_recipe(add(_merge))
    merge.add_argument("--trained", required=True, metavar="PATH", help="An export as trained, delta or lora.")
    merge.add_argument("--to", required=True, metavar="PATH", help="A new path.")
    merge.add_argument("--format", default="model", help="model, or another format of `nbmem export`.")
    for sub in (sample, predict, export, merge):
        sub.add_argument("--strength", metavar="S", help=STRENGTH.help)

    upload = _with_run(add(_upload))
    upload.add_argument("--to", required=True, metavar="OWNER/NAME", help="The repository. It is made if need be.")
    upload.add_argument(
        "--public", action="store_true", help="Make a new repository public, or allow one that is public already."
    )
    upload.add_argument("--force", action="store_true", help="Replace files there that nbmem did not upload.")

    add(_cache).add_argument("--prune", action="store_true", help="Free what nbmem wrote and no unfinished run uses.")

    notebook = add(_notebook)
    notebook.add_argument("name", metavar="NAME", help="Such as quickstart, memory or flux.")
    notebook.add_argument("--out", required=True, metavar="FILE", help="The new notebook.")

    doctor = add(_doctor)
    doctor.add_argument("--report", metavar="FILE", help="Also write it all as JSON, to send with a bug report.")
    doctor.add_argument(
        "--models",
        nargs="*",
        metavar="NAME",
        help="Also download released models, and train each for a few steps. By default the smallest of each family.",
    )
    return parser


def _with_run(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    return parser


def _with_recipe(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE.yaml", help="Flags override what it says.")
    _add_flags(parser.add_argument_group("settings"), SETTINGS)
    _add_flags(parser.add_argument_group("options of some models"), catalog.all_options())
    return parser


def _add_flags(group: Any, declared: Mapping[str, Setting]) -> None:
    """Add a flag for each setting. One that is not given is left out of the parsed arguments."""
    for name, setting in declared.items():
        common = {"dest": _SETTING_PREFIX + name, "default": argparse.SUPPRESS}
        help = setting.help.replace("%", "%%")
        if setting.parse is settings.boolean:
            group.add_argument(_flag(name), nargs="?", const=True, metavar="BOOL", help=help, **common)
            group.add_argument(_flag(f"no_{name}"), action="store_false", **common)
            continue
        values = [*setting.choices, "VALUE"] if setting.parse else setting.choices
        may_repeat = setting.parse in (settings.texts, settings.patterns, settings.pairs, data_sets.parse)
        action = "append" if may_repeat else "store"
        group.add_argument(_flag(name), action=action, metavar="|".join(values), help=help, **common)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _recipe(arguments: argparse.Namespace) -> Recipe:
    """Return the recipe in the named file, or else the default one, with the flags laid over it."""
    recipe = Recipe.load(arguments.recipe) if arguments.recipe else Recipe()
    given = {
        name.removeprefix(_SETTING_PREFIX): value
        for name, value in vars(arguments).items()
        if name.startswith(_SETTING_PREFIX)
    }
    changes = {name: value for name, value in given.items() if name in SETTINGS}
    options = {name: value for name, value in given.items() if name not in SETTINGS}
    if "data" in changes:
        changes["data"] = data_sets.from_flags(changes["data"])
    if "steps" in changes or "epochs" in changes:  # Either flag overrides the file's length, however that is stated.
        changes = {"steps": None, "epochs": None} | changes
    return recipe.replace(**changes, options={**recipe.options, **options})


# The commands.


def _demo(arguments: argparse.Namespace) -> Result:
    """Teach whisper-tiny the tones of a telephone keypad."""
    from nbmem.demo import demo_recipe

    return _train_and_watch(demo_recipe(cache_folder("demo")), arguments.out)


def _estimate(arguments: argparse.Namespace) -> Result:
    """Forecast the memory and the time of a run."""
    estimate = launch.estimate(_recipe(arguments), arguments.hardware)
    return Result(estimate.to_dict(), repr(estimate))


def _plan(arguments: argparse.Namespace) -> Result:
    """Decide every auto, and print the recipe."""
    estimate = launch.planned(_recipe(arguments), arguments.hardware)
    comments = "".join(f"# {line}\n" for line in [estimate.verdict, *estimate.reasons])
    return Result(estimate.to_dict(), comments + estimate.recipe.to_yaml().rstrip())


def _train(arguments: argparse.Namespace) -> Result:
    """Train. The same command again resumes."""
    return _train_and_watch(_recipe(arguments), arguments.out, arguments.force)


def _resume(arguments: argparse.Namespace) -> Result:
    """Go on with a run from its last checkpoint."""
    return _train_and_watch(launch.asked_of(arguments.folder), arguments.folder, arguments.force)


def _train_and_watch(recipe: Recipe, out: str, force: bool = False) -> Result:
    if launcher.is_follower():
        sys.exit(launch.follow(recipe, out))
    run = launch.start(recipe, out, force=force)
    try:
        run.watch()
    except RunError as error:
        raise _RunFailed(error, run) from None
    return Result(run.to_dict(), run_text(run))


def _data(arguments: argparse.Namespace) -> Result:
    """Show what was read from the data, and what was not."""
    recipe = _recipe(arguments)
    require_data(recipe)
    listing, validation = launch.listings(recipe, all_texts=arguments.json)
    # Only the form that is asked for is made, because either can be as large as the data.
    if arguments.json:
        values = listing.to_dict()
        if validation:
            values["validation"] = validation.to_dict()
        return Result(values, "")
    texts = [listing_text("data", listing)]
    if validation:
        texts.append(listing_text("validation_data", validation))
    return Result({}, "\n\n".join(texts))


def _evaluate(arguments: argparse.Namespace) -> Result:
    """Score the base model and a run's result on the same examples."""
    evaluation = Run(arguments.folder).evaluate(arguments.data, arguments.metric)
    return Result(evaluation.to_dict(), repr(evaluation))


def _sample(arguments: argparse.Namespace) -> Result:
    """Try a run's result so far."""
    samples = Run(arguments.folder).sample(*arguments.inputs, strength=arguments.strength)
    return Result({"samples": [dataclasses.asdict(sample) for sample in samples]}, "\n".join(map(str, samples)))


def _predict(arguments: argparse.Namespace) -> Result:
    """Run a run's result on each file of a folder, or each row of a table."""
    reading = {"columns": arguments.columns, "encoding": arguments.encoding}
    predictions = Run(arguments.folder).predict(arguments.inputs, arguments.to, strength=arguments.strength, **reading)
    return Result(predictions.to_dict(), repr(predictions))


def _compare(arguments: argparse.Namespace) -> Result:
    """Show runs side by side."""
    comparison = nbmem.compare(*arguments.folders)
    return Result(comparison.to_dict(), repr(comparison))


def _export(arguments: argparse.Namespace) -> Result:
    """Write a kept checkpoint for other libraries to load."""
    path = Run(arguments.folder).export(
        arguments.to, save=arguments.save, format=arguments.format, rank=arguments.rank, strength=arguments.strength
    )
    values: dict[str, Any] = {"model": str(path)}
    extraction = read_record(Extraction, path / Extraction.NAME)
    if extraction:
        values |= vars(extraction) | {"kept_gain": extraction.kept_gain}
    return Result(values, str(path))


def _merge(arguments: argparse.Namespace) -> Result:
    """Put trained tensors, a delta or an adapter back into the model that they came from."""
    trained = Path(arguments.trained).expanduser()
    to = Path(arguments.to).expanduser()
    if not trained.exists():
        raise InputError(f"{trained} is no file. Name an export in the format trained, delta or lora.")
    if to.exists() or to.is_symlink():
        raise InputError(f"{to} exists already. Name a new path, so that nothing is overwritten.")
    strength = STRENGTH.read("strength", arguments.strength)
    path = client.ask_once(
        "merge", recipe=_recipe(arguments), trained=trained, to=to, format=arguments.format, strength=strength
    )
    return Result({"model": path}, path)


def _upload(arguments: argparse.Namespace) -> Result:
    """Send a run's model to the Hugging Face Hub."""
    url = Run(arguments.folder).upload(arguments.to, public=arguments.public, force=arguments.force)
    return Result({"url": url}, url)


def _cache(arguments: argparse.Namespace) -> Result:
    """Show what nbmem's cache holds."""
    freed_bytes = sum(entry.size_bytes for entry in cache.prune()) if arguments.prune else None
    entries = cache.entries()
    listed = [vars(entry) | {"path": str(entry.path)} for entry in entries]
    values = {"folder": str(cache_home()), "entries": listed, "freed_bytes": freed_bytes or 0}
    return Result(values, cache_text(entries, freed_bytes))


def _notebook(arguments: argparse.Namespace) -> Result:
    """Write a tutorial that carries nbmem inside it."""
    from nbmem.tutorials.packing import write_self_contained

    path = write_self_contained(arguments.name, Path(arguments.out).expanduser())
    return Result({"notebook": str(path)}, str(path))


def _doctor(arguments: argparse.Namespace) -> Result:
    """Measure this machine, and check each technique on it."""
    wants_default_models = arguments.models == []
    report = nbmem.doctor(arguments.report, models=True if wants_default_models else arguments.models)
    return Result(report.to_dict(), repr(report))
