"""What can be done with the run on screen: scoring it or running it on other data, and exporting it."""

import functools
from pathlib import Path

from nbmem.api.run import Run
from nbmem.data import suffixes
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.runs import checkpoints
from nbmem.runs.folder import Extraction, RunFolder, read_record
from nbmem.training.formats import default_file_name
from nbmem.ui.controls import OneAtATime, button, named, read_from, row, set_visible, write_into
from nbmem.ui.elements import explanation, heading, note, plain, quiet, with_code
from nbmem.ui.file_browser import InputPicker
from nbmem.ui.lean import HTML, Dropdown, FloatSlider, HBox, Text, VBox
from nbmem.ui.paths import nearby
from nbmem.ui.terminal import scores_text
from nbmem.widgets.data_picker import DATA_FILES

_OTHER_DATA_HELP = (
    "“Evaluate” scores the base model and the result on data that has the expected answers, laid out like the training "
    "data. “Predict” writes the result's answer for each row of a table, or each file of a folder, into a new file."
)
_LOADING_HELP = "To load it in Python, you need torch and the library in the first line, but not nbmem:"
_STRENGTH_HELP = (
    "How much of what it learned is used by “Try the model”, “Predict” and “Export”. "
    "At 1 it is the result. Lower is nearer to the base model, and forgets less."
)


class Strength:
    """The slider for `strength`, with the run's scores at the nearest strength that it measured."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._slider = named(FloatSlider(1.0, min=0.05, max=1.0, step=0.05, description="Strength"), "strength")
        self._slider.observe(lambda _: self.show(), "value")
        self._measured = named(HTML(layout={"flex": "1"}), "at-strength")
        self.widget = row(self._slider, self._measured)

    @property
    def value(self) -> float:
        """The strength that is chosen, without the rounding error of the slider's steps."""
        return round(self._slider.value, 2)

    def show(self) -> None:
        """Write what the slider does, and what is known of its value."""
        html = explanation(_STRENGTH_HELP)
        strengths = self._run.strengths
        if strengths:
            nearest = min(strengths, key=lambda row: abs(row["strength"] - self.value))
            html += plain(f"Measured at {nearest['strength']:g}: {scores_text(nearest['scores'])}")
        self._measured.value = html


class ResultActions:
    """The widgets under a run's summary. They belong to that run for good, whatever the form says later."""

    def __init__(self, run: Run, jobs: OneAtATime, strength: Strength) -> None:
        strength.show()
        self.widget = VBox([_OtherData(run, jobs, strength).widget, _Export(run, jobs, strength).widget])


class _OtherData:
    """A box for a path, with “Evaluate” and “Predict”."""

    def __init__(self, run: Run, jobs: OneAtATime, strength: Strength) -> None:
        self._run = run
        self._strength = strength
        placeholder = "A file or a folder. Empty evaluates on the examples that were kept out of training."
        self._path = named(Text(placeholder=placeholder, continuous_update=False, layout={"flex": "1"}), "other-data")
        self._outcome = named(HTML(), "applied")
        picker = InputPicker(lambda path: write_into(self._path, path), (*DATA_FILES, *suffixes.MEDIA), takes_many=True)
        evaluating = button("Evaluate", lambda: jobs.do(self._evaluate, self._outcome))
        predicting = button("Predict", lambda: jobs.do(self._predict, self._outcome))
        top = HTML(heading(f"Use {nearby(run.folder)} on other data") + explanation(_OTHER_DATA_HELP))
        self.widget = named(
            VBox([top, row(self._path, evaluating, predicting), picker.widget, self._outcome]), "applying"
        )

    def _show_progress(self, doing: str) -> None:
        self._outcome.value = quiet(f"{doing}…")

    def _evaluate(self) -> None:
        path = read_from(self._path).strip()
        self._show_progress("Loading the model")
        evaluation = self._run.evaluate(path or None, on_progress=self._show_progress)
        top = heading(f"{nearby(self._run.folder)} on {path or 'the examples that were kept out of training'}")
        self._outcome.value = top + evaluation._repr_html_()

    def _predict(self) -> None:
        path = read_from(self._path).strip()
        if not path:
            raise InputError("There is nothing to predict. Upload or choose a table or a folder first.")
        self._show_progress("Loading the model")
        strength = self._strength.value
        predictions = self._run.predict(path, strength=strength, on_progress=self._show_progress)
        remark = "" if strength == 1 else f", at a strength of {strength:g}"
        self._outcome.value = heading(f"{nearby(self._run.folder)} on {path}{remark}") + predictions._repr_html_()


class _Export:
    """A button for each format that this run can be written in."""

    def __init__(self, run: Run, jobs: OneAtATime, strength: Strength) -> None:
        self._run = run
        self._strength = strength
        self._jobs = jobs
        self._outcome = named(HTML(), "exported")
        self._steps = _steps_to_export(run)
        labels = {"result": "from the result", "best": "from the best checkpoint", "last": "from the last checkpoint"}
        options = [(f"{labels[save]}, of step {step:,}", save) for save, step in self._steps.items()]
        self._save = named(Dropdown(options=options, layout={"width": "auto"}), "checkpoint")
        set_visible(self._save, len(options) > 1)
        formats = [self._format_row(name, help) for name, help in run.formats.items()]
        top = HTML(heading(f"Export {nearby(run.folder)}"))
        self.widget = named(VBox([top, self._save, *formats, self._outcome]), "export")

    def _format_row(self, name: str, help: str) -> HBox:
        export = functools.partial(self._export, name)
        pressed = button(
            f"Export as {name}", lambda: self._jobs.do(export, self._outcome), layout={"min_width": "170px"}
        )
        return row(pressed, HTML(with_code(help), layout={"flex": "1"}))

    def _export(self, format: str) -> None:
        run = self._run
        save = self._save.value
        strength = self._strength.value
        to = None
        if save != "result":  # It goes beside the result. Its name says what it is, so it is never written twice.
            to = run.folder / f"step-{self._steps[save]}-{default_file_name(format, strength)}"
        is_the_result = (format, save, strength) == ("model", "result", 1) and run.model_step == self._steps[save]
        path = run.model if is_the_result else to
        if not (path and path.exists()):
            self._outcome.value = quiet(f"Exporting {nearby(run.folder)} as {format}…")
            path = run.export(to, save=save, format=format, strength=strength)
        loading = _loading_html(run, path) if format == "model" else ""
        self._outcome.value = note(_exported_text(run, path), "good") + loading


def _steps_to_export(run: Run) -> dict[str, int]:
    """Return the step of the result, and those of the best and the last checkpoints where they differ from it."""
    history = run.history
    steps = {"result": history.result_step}
    for save, step in (("best", checkpoints.best_step(RunFolder(run.folder).saves)), ("last", history.saved_step)):
        if step and step not in steps.values():
            steps[save] = step
    return steps


def _loading_html(run: Run, model_folder: Path) -> str:
    """Return the code that loads an exported model, where its family has any."""
    try:
        spec, _ = catalog.find(run.recipe.model, run.recipe.random_weights)
    except InputError:  # The base model is gone.
        return ""
    if not spec.loading_code:
        return ""
    code = spec.loading_code.replace("FOLDER", repr(nearby(model_folder)))
    return explanation(_LOADING_HELP) + f"<pre>{plain(code)}</pre>"


def _exported_text(run: Run, path: Path) -> str:
    sentences = [f"{nearby(run.folder)} is exported to {nearby(path)}."]
    extraction = read_record(Extraction, path / Extraction.NAME)
    if extraction:
        sentences.append(str(extraction))
    sentences.append("The notebook's file browser shows it, and can download its files.")
    return " ".join(sentences)
