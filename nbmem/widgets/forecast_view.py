"""The forecast for whatever the form holds, and what would make it fit.

A forecast takes seconds, and the user goes on editing meanwhile. So each is asked for on a thread, and its answer is
drawn only if its question is still the current one. Answers are remembered, so going back to a setting is instant.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from nbmem import hardware
from nbmem.api import checks, client, launch
from nbmem.errors import InputError, RunError
from nbmem.places import on_colab
from nbmem.recipe import SETTINGS, Recipe
from nbmem.runs.estimate import Estimate
from nbmem.ui.controls import button, card, named, replace_children, row, set_visible
from nbmem.ui.elements import div, explanation, gauge, note, plain, quiet, title
from nbmem.ui.lean import HTML, Dropdown, HBox, VBox
from nbmem.ui.markup import costs_html, peak_html, step_html, verdict_html
from nbmem.ui.redrawing import Latest
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes
from nbmem.widgets import fitting, method_costs
from nbmem.widgets.data_view import DataView
from nbmem.widgets.field import as_text
from nbmem.widgets.form import Form
from nbmem.widgets.run_folders import data_changed_at_ns, distrust_times, training_here

PUT_OFF = "The forecast is put off while a run needs the RAM."
RETRY_S = 2
ONLY_FORECASTS = "This list only changes the forecast. Training always runs on this machine."
NO_GPU = (
    "This machine has no GPU, so the forecast is for a free Colab T4 unless you choose otherwise. "
    "Training always runs on this machine: to see how slowly, choose “this machine”."
)
NO_DATA = "Add your data in step 2. Until then, this is for made-up examples."
BAD_DATA = "The data cannot be used yet: step 2 says why. This bar is for the model alone."
WORKING = "…"


class Question(NamedTuple):
    """All that a forecast depends on."""

    recipe: Recipe
    hardware: str
    data_changed_at_ns: tuple[int, ...]


class Answer(NamedTuple):
    """A forecast. Its advice, which is slower, may be yet to come."""

    estimate: Estimate
    has_data: bool  # Whether the recipe's data could be read, and went into it.
    is_complete: bool = False


class ForecastView:
    """The panel's card "Will it fit?". `load` puts a changed recipe into the form."""

    def __init__(self, form: Form, data: DataView, load: Callable[[Recipe], None]) -> None:
        self._form = form
        self._data = data
        self._load = load
        self._background = Latest()
        self._lock = threading.RLock()
        self._question: Question | None = None  # None while the form holds a mistake.
        self._answers: dict[Question, Answer] = {}  # The latest to be shown is last.
        self._impossible: set[Question] = set()  # Those whose recipe cannot use the other method.
        self._is_asking = False
        self._details_of: Estimate | None = None
        self._find_hardware = functools.cache(hardware.find)

        has_gpu = self._find_hardware("here").is_gpu
        titles = [("this machine", "here"), *((preset.title, name) for name, preset in hardware.PRESETS.items())]
        self._hardware = Dropdown(
            options=titles, value="here" if has_gpu else "t4", layout={"flex": "1", "width": "auto"}
        )
        self._hardware.observe(lambda _: self.show(), "value")
        self._verdict = named(HTML(), "verdict")
        self._details = named(HTML(), "details")
        self._message = named(HTML(), "fit")
        self._savings = named(VBox(), "savings")
        self._fit_button = button("Make it fit", lambda: self._work(self._make_it_fit), button_style="primary")
        self._savings_button = button("What would save memory?", lambda: self._work(self._list_savings))
        again = button("Check again", self._check_again, tooltip="Read the data and the free memory afresh")
        self.method_costs = named(HTML(), "costs")  # The panel puts it beside the choice of full fine-tuning or LoRA.
        self.widget = card(
            row(HTML(title("Will it fit?")), named(self._hardware, "hardware")),
            HTML(explanation(ONLY_FORECASTS if has_gpu else NO_GPU)),
            self._verdict,
            self._details,
            row(self._fit_button, self._savings_button, again),
            self._message,
            self._savings,
            flex="1 1 280px",
            min_width="0",
        )

    def show(self) -> None:
        """Follow a change in the form: draw the known answer, or else ask for one."""
        with self._lock:
            self._question = None
            self._message.value = ""
            replace_children(self._savings, ())
            if self._is_asking:
                client.forecaster.withdraw()
            try:
                recipe = self._form.recipe
            except InputError as error:
                self._draw_mistake(error)
                return
            self._begin_question(recipe)
        family, _ = self._form.find()
        self._data.show(recipe, family)
        self._work(self._answer)

    def _begin_question(self, recipe: Recipe) -> None:
        try:
            checks.check_settings(recipe, self._find_hardware(self._hardware.value))
            if not self._form.force.value:
                checks.check_learning_rate(recipe)
        except InputError as error:
            self._draw_mistake(error)
            return
        question = self._question = Question(recipe, self._hardware.value, data_changed_at_ns(recipe))
        if question in self._answers:
            self._draw_answer(question)
        else:
            self._draw_unanswered(self._meanwhile_html(question) + note("Working out the forecast…"))

    def check_for_slips(self, recipe: Recipe) -> None:
        """Raise if the batch is larger than the data, unless the user means it. That needs no forecast."""
        if self._form.force.value or recipe.batch_size == "auto":
            return
        count = self._data.count(recipe)
        if 0 < count < recipe.batch_size:
            raise InputError(
                f"`batch_size={recipe.batch_size}` is more than the {count:,} examples that there are, so a batch "
                "would only repeat them. Lower `batch_size`, or use `force`.",
                setting="batch_size",
            )

    def has_other_files(self) -> bool:
        """Return whether the data's folder has changed since the forecast was made."""
        question = self._question
        return question is not None and question.data_changed_at_ns != data_changed_at_ns(question.recipe)

    def _check_again(self) -> None:
        with self._lock:
            self._answers.clear()
        self._find_hardware.cache_clear()
        self._data.forget()
        distrust_times()
        self.show()

    # Asking the forecaster, which is a process of its own.

    def _work(self, job: Callable[[Question], None]) -> None:
        """Have a job done for the current question, in the background."""
        question = self._question
        if question:
            self._background.do(lambda: self._attempt(job, question))

    def _attempt(self, job: Callable[[Question], None], question: Question) -> None:
        """Do a job. While a training run keeps the forecaster closed, retry until the question changes."""
        while question is self._question:
            try:
                job(question)
                return
            except client.Closed:  # A run has closed the forecaster, even if its start was then refused.
                if on_colab():  # There this runs on the main thread, which must not wait.
                    self._say(question, note(f"{PUT_OFF} Press “Check again” when it has ended."))
                    return
                self._say(question, note(PUT_OFF))
                time.sleep(RETRY_S)
            except (InputError, RunError) as error:
                if question is self._question:  # Otherwise the error only says that it was withdrawn.
                    self._say_mistake(question, error)
                return

    def _ask(self, job: str, recipe: Recipe, hardware_name: str, **arguments: Any) -> Any:
        listing = self._data.name_listing(recipe)
        if not listing:  # The preview says what is wrong with the data, and the model is forecast without it.
            recipe = recipe.replace(data=None, validation_data=None)
        if training_here():
            raise client.Closed(PUT_OFF)
        self._is_asking = True
        try:
            return launch.ask_forecaster(job, recipe, hardware_name, listing=listing, **arguments)
        finally:
            self._is_asking = False
            if training_here():
                client.forecaster.close()

    def _estimate(self, hardware_name: str, recipe: Recipe, advice: str) -> Estimate:
        """Return a forecast whose sentences name settings by the panel's labels."""
        answer = self._ask("estimate", recipe, hardware_name, advice=advice)
        answer["verdict"] = in_panel_words(answer["verdict"])
        for name in ("advice", "reasons"):
            answer[name] = [in_panel_words(sentence) for sentence in answer[name]]
        return Estimate.from_dict(answer)

    # The jobs.

    def _answer(self, question: Question) -> None:
        """Get the figures first, then those of the other method, and last the advice, which is slowest.

        A run that does not fit gets its advice only from “Make it fit”.
        """
        recipe = question.recipe
        self.check_for_slips(recipe)
        has_data = bool(recipe.data) and self._data.is_usable(recipe)
        if question not in self._answers:
            self._remember(question, Answer(self._estimate(question.hardware, recipe, "never"), has_data))
        answer = self._answers[question]
        with contextlib.suppress(
            RunError
        ):  # A run has started, or the form has changed. The figures stand as they are.
            if question is self._question:
                self._answer_for_other_method(question, has_data)
            if answer.estimate.fits and not answer.is_complete and question is self._question:
                advised = self._estimate(question.hardware, recipe, "always")
                self._remember(question, Answer(advised, has_data, is_complete=True))

    def _answer_for_other_method(self, question: Question, has_data: bool) -> None:
        try:
            other = question._replace(recipe=method_costs.other_method(question.recipe))
            if other not in self._answers:
                self._remember(other, Answer(self._estimate(other.hardware, other.recipe, "never"), has_data))
        except InputError:
            self._impossible.add(question)
        with self._lock:
            if question is self._question:
                self._draw_method_costs(question)

    def _make_it_fit(self, question: Question) -> None:
        self._say(question, quiet("Looking for the least that must change…"))
        changes = fitting.changes_to_fit(question.recipe, functools.partial(self._estimate, question.hardware))
        if question != self._question:
            return
        self._load(question.recipe.replace(**changes))
        described = [f"“{SETTINGS[name].labelled(name)}” to {as_text(value)}" for name, value in changes.items()]
        self._message.value = note(f"Changed {', '.join(described)}." if changes else "Nothing has to change.")

    def _list_savings(self, question: Question) -> None:
        self._say(question, quiet("Making a forecast for each technique…"))
        techniques = self._ask("savings", question.recipe, question.hardware)
        forecast = functools.partial(self._estimate, question.hardware)
        found = []
        for saving in fitting.savings(question.recipe, self._answers[question].estimate, techniques, forecast):
            if question is not self._question:
                return
            found.append(saving)
        found.sort(key=lambda saving: saving.saved_bytes, reverse=True)
        about = "What each would save. “Use” also holds the other memory settings where they are now."
        with self._lock:
            if question is self._question:
                self._message.value = quiet(about if found else "No further technique would save any memory.")
                replace_children(self._savings, [self._saving_row(saving) for saving in found])

    # Drawing.

    def _remember(self, question: Question, answer: Answer) -> None:
        with self._lock:
            self._answers[question] = answer
            if question == self._question:
                self._draw_answer(question)

    def _saving_row(self, saving: fitting.Saving) -> HBox:
        saved = f"<b>{format_bytes(saving.saved_bytes)}</b>"
        text = HTML(div("spread", f"<span>{plain(in_panel_words(saving.label))}</span>", saved), layout={"flex": "1"})
        return row(text, button("Use", lambda: self._load(saving.recipe)))

    def _say_mistake(self, question: Question, error: Exception) -> None:
        """Show an error of a job. It takes the place of a green verdict, and stands under a red one."""
        with self._lock:
            answer = self._answers.get(question)
            if answer and not answer.estimate.fits:
                self._say(question, note(in_panel_words(error), "bad"))
            elif question is self._question:
                self._draw_mistake(error)

    def _draw_mistake(self, error: Exception) -> None:
        self._draw_unanswered(note(in_panel_words(error), "bad"))

    def _say(self, question: Question, html: str) -> None:
        """Show a message under the forecast, or in its place while there is none."""
        with self._lock:
            if question != self._question:
                return
            if question in self._answers:
                self._message.value = html
            else:
                self._draw_unanswered(self._meanwhile_html(question) + html)

    def _meanwhile_html(self, question: Question) -> str:
        """Return what stands in until the dry run answers: this model's last forecast, faded, or its weights' size."""
        for earlier, answer in reversed(self._answers.items()):
            if earlier.recipe.model == question.recipe.model and earlier.hardware == question.hardware:
                return div("stale", peak_html(answer.estimate, ", before this change"))
        _, source = self._form.find()
        if not source.entry:
            return ""
        machine = self._find_hardware(question.hardware)
        limit_bytes = machine.gpu_bytes or machine.host_bytes
        return gauge("The weights alone, in 16 bits", {"weights": 2 * source.entry.parameters}, limit_bytes)

    def _draw_unanswered(self, html: str) -> None:
        """Show `html` in place of the verdict. The last details stay, faded, so that the panel does not jump."""
        self._verdict.value = div("stack", html)
        self._details.add_class("nbmem-stale")
        self.method_costs.value = method_costs.costs_html(WORKING, WORKING)
        self._form.show_decided(None, None)
        self._savings_button.disabled = True
        set_visible(self._fit_button, False)

    def _draw_answer(self, question: Question) -> None:
        answer = self._answers.pop(question)
        self._answers[question] = answer  # Reinserting it moves it to the end.
        estimate = answer.estimate
        if answer.has_data:
            self._verdict.value = verdict_html(estimate)
        elif question.recipe.data:
            self._verdict.value = div("stack", peak_html(estimate), note(BAD_DATA, "bad"))
        else:
            self._verdict.value = div("stack", verdict_html(estimate), note(NO_DATA))
        if estimate is not self._details_of:
            self._details.value = div("stack", costs_html(estimate), step_html(estimate, is_folded=True))
            self._details_of = estimate
        self._details.remove_class("nbmem-stale")
        self._draw_method_costs(question)
        self._form.show_decided(question.recipe, estimate.recipe)
        self._savings_button.disabled = False
        set_visible(self._fit_button, not estimate.fits)

    def _draw_method_costs(self, question: Question) -> None:
        other: Estimate | str = "not with these settings" if question in self._impossible else WORKING
        with contextlib.suppress(InputError, KeyError):
            other = self._answers[question._replace(recipe=method_costs.other_method(question.recipe))].estimate
        chosen = self._answers[question].estimate
        full, lora = (other, chosen) if question.recipe.lora else (chosen, other)
        self.method_costs.value = method_costs.costs_html(full, lora)
