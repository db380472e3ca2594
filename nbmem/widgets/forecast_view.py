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

from ipywidgets import HTML, Dropdown, HBox, VBox

from nbmem import hardware
from nbmem.api import client, launch
from nbmem.api.checks import check_settings
from nbmem.api.run import workers
from nbmem.errors import InputError, RunError
from nbmem.places import on_colab
from nbmem.recipe import MEMORY_SETTINGS, SETTINGS, Recipe
from nbmem.runs.estimate import Estimate
from nbmem.ui.controls import button, card, named, row, set_visible
from nbmem.ui.elements import div, gauge, note, plain, quiet
from nbmem.ui.markup import costs_html, peak_html, step_html, verdict_html
from nbmem.ui.redrawing import Latest
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes
from nbmem.widgets.data_view import DataView
from nbmem.widgets.field import as_text
from nbmem.widgets.form import Form

PUT_OFF = "The forecast is put off while a run needs the RAM."
RETRY_S = 2
ONLY_FORECASTS = "This list only changes the forecast. Training always runs on this machine."


class Question(NamedTuple):
    """The recipe and the hardware that a forecast is asked for."""

    recipe: Recipe
    hardware: str


class Answer(NamedTuple):
    """A forecast, with its plot and its details already drawn."""

    estimate: Estimate
    details_html: str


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
        self._is_asking = False
        self._find_hardware = functools.cache(hardware.find)

        titles = [("this machine", "here"), *((preset.title, name) for name, preset in hardware.PRESETS.items())]
        self._hardware = named(Dropdown(options=titles, layout={"flex": "1", "width": "auto"}), "hardware")
        self._hardware.observe(lambda _: self.show(), "value")
        self._verdict = named(HTML(), "verdict")
        self._details = named(HTML(), "details")
        self._message = named(HTML(), "fit")
        self._savings = named(VBox(), "savings")
        self._fit_button = button("Make it fit", lambda: self._work(self._make_it_fit), button_style="primary")
        self._savings_button = button("What would save memory?", lambda: self._work(self._list_savings))
        again = button("Check again", self._check_again, tooltip="Read the data and the free memory afresh")
        self.widget = card(
            row(HTML(div("title", "Will it fit?")), self._hardware),
            HTML(div("help", ONLY_FORECASTS)),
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
            self._savings.children = ()
            if self._is_asking:
                client.forecaster.withdraw()
            try:
                recipe = self._form.recipe
                check_settings(recipe, self._find_hardware(self._hardware.value))
            except InputError as error:
                self._draw_unanswered(note(in_panel_words(error), "bad"))
                return
            if self._data.has_other_files(recipe):
                self._answers.clear()
            question = self._question = Question(recipe, self._hardware.value)
            is_known = question in self._answers
            if is_known:
                self._draw_answer(question)
            else:
                self._draw_unanswered(self._meanwhile_html(question) + note("Working out the forecast…"))
        family, _ = self._form.find()
        self._data.show(recipe, family)
        if not is_known:
            self._work(self._answer)

    def has_other_files(self) -> bool:
        """Return whether the data's folder has changed since the forecast was made."""
        question = self._question
        return question is not None and self._data.has_other_files(question.recipe)

    def _check_again(self) -> None:
        with self._lock:
            self._answers.clear()
        self._find_hardware.cache_clear()
        self._data.forget()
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
                    self._say(question, note(in_panel_words(error), "bad"))
                return

    def _ask(self, job: str, recipe: Recipe, hardware_name: str, **arguments: Any) -> Any:
        listing = self._data.name_listing(recipe)
        if not listing:  # The preview says what is wrong with the data, and the model is forecast without it.
            recipe = recipe.replace(data=None, validation_data=None)
        if _is_training():
            raise client.Closed(PUT_OFF)
        self._is_asking = True
        try:
            return launch.ask_forecaster(job, recipe, hardware_name, listing=listing, **arguments)
        finally:
            self._is_asking = False
            if _is_training():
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
        """Get the figures first, and then the advice, which is slower.

        A run that does not fit gets its advice only from “Make it fit”.
        """
        estimate = self._estimate(question.hardware, question.recipe, "never")
        details = div("stack", costs_html(estimate), step_html(estimate))
        self._remember(question, Answer(estimate, details))
        if estimate.fits and question == self._question:
            with contextlib.suppress(RunError):  # A run has started, and the figures stand without advice.
                self._remember(question, Answer(self._estimate(question.hardware, question.recipe, "always"), details))

    def _make_it_fit(self, question: Question) -> None:
        self._say(question, quiet("Looking for the least that must change…"))
        changes = changes_to_fit(question.recipe, functools.partial(self._estimate, question.hardware))
        if question != self._question:
            return
        self._load(question.recipe.replace(**changes))
        described = [f"“{SETTINGS[name].labelled(name)}” to {as_text(value)}" for name, value in changes.items()]
        self._message.value = note(f"Changed {', '.join(described)}." if changes else "Nothing has to change.")

    def _list_savings(self, question: Question) -> None:
        self._say(question, quiet("Running a dry step for each technique…"))
        savings = self._ask("savings", question.recipe, question.hardware)
        savings.sort(key=lambda saving: saving["saved_bytes"], reverse=True)
        with self._lock:
            if question == self._question:
                self._message.value = quiet("What each would take off a step's peak, with nothing offloaded:")
                self._savings.children = [self._saving_row(question.recipe, **saving) for saving in savings]

    # Drawing.

    def _remember(self, question: Question, answer: Answer) -> None:
        with self._lock:
            self._answers[question] = answer
            if question == self._question:
                self._draw_answer(question)

    def _saving_row(self, recipe: Recipe, change: dict[str, Any], label: str, saved_bytes: int) -> HBox:
        saved = f"<b>{format_bytes(saved_bytes)}</b>" if saved_bytes > 0 else quiet("nothing")
        text = HTML(div("spread", f"<span>{plain(in_panel_words(label))}</span>", saved), layout={"flex": "1"})
        return row(text, button("Use", lambda: self._load(recipe.replace(**change)), disabled=saved_bytes <= 0))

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
        self._form.show_decided(None, None)
        self._savings_button.disabled = True
        set_visible(self._fit_button, False)

    def _draw_answer(self, question: Question) -> None:
        answer = self._answers.pop(question)
        self._answers[question] = answer  # Reinserting it moves it to the end.
        self._verdict.value = verdict_html(answer.estimate)
        self._details.value = answer.details_html
        self._details.remove_class("nbmem-stale")
        self._form.show_decided(question.recipe, answer.estimate.recipe)
        self._savings_button.disabled = False
        set_visible(self._fit_button, not answer.estimate.fits)


def _is_training() -> bool:
    return any(worker.poll() is None for worker in list(workers.values()))


def changes_to_fit(recipe: Recipe, forecast: Callable[[Recipe, str], Estimate]) -> dict[str, Any]:
    """Return the fewest changes to the user's memory settings with which the run fits.

    It plans with all of them at auto, and then puts back, one at a time, each of the user's choices that can stay.
    """
    chosen = {name: getattr(recipe, name) for name in MEMORY_SETTINGS if getattr(recipe, name) != "auto"}
    freed = recipe.replace(**dict.fromkeys(chosen, "auto"))
    fastest = forecast(freed, "if-unfit")
    if not fastest.fits:
        raise InputError(" ".join(["Even with the memory settings at auto, no plan fits.", *fastest.advice[1:]]))
    best = fastest
    for name, value in chosen.items():
        with_choice = freed.replace(**{name: value})
        attempt = best if getattr(best.recipe, name) == value else forecast(with_choice, "never")
        # Nearly anything fits with enough of it on disk, but no choice is worth keeping at that price.
        if attempt.fits and attempt.moved_bytes_per_step <= fastest.moved_bytes_per_step:
            freed = with_choice
            best = attempt
    return {name: getattr(best.recipe, name) for name, value in chosen.items() if getattr(best.recipe, name) != value}
