"""The forecast for whatever the form holds, and what would make it fit."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from ipywidgets import HTML, Dropdown, VBox

from nbmem import hardware
from nbmem.api import client, launch
from nbmem.api.checks import check_settings
from nbmem.api.run import workers
from nbmem.errors import InputError, RunError
from nbmem.places import on_colab
from nbmem.recipe import MEMORY_SETTINGS, SETTINGS, Recipe
from nbmem.runs.estimate import Estimate
from nbmem.ui.controls import Latest, button, card, named, row, set_visible
from nbmem.ui.elements import div, gauge, note, plain, quiet
from nbmem.ui.markup import costs_html, peak_html, step_html, verdict_html
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes
from nbmem.widgets.data_view import DataView
from nbmem.widgets.form import Form, as_text

Question = tuple[Recipe, str]  # With the name of the hardware.
PUT_OFF = "The forecast is put off while a run needs the RAM."
RETRY_S = 2
ONLY_FORECASTS = "This list only changes the forecast. Training always runs on this machine."


class ForecastView:
    def __init__(self, form: Form, data: DataView, load: Callable[[Recipe], None]) -> None:
        self._form, self._data, self._load = form, data, load
        self._aside, self._drawing = Latest(), threading.RLock()
        self._question: Question | None = None
        self._is_asking = False
        self._answers: dict[Question, tuple[Estimate, str]] = {}  # Each with its details, drawn. The latest is last.
        self._find_hardware = functools.cache(hardware.find)
        titles = [("this machine", "here"), *((preset.title, name) for name, preset in hardware.PRESETS.items())]
        self._hardware = named(Dropdown(options=titles, layout={"flex": "1", "width": "auto"}), "hardware")
        self._hardware.observe(lambda _: self.show(), "value")
        self._verdict, self._details, self._message = (named(HTML(), name) for name in ("verdict", "details", "fit"))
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
        """Follows a change in the form."""
        with self._drawing:
            self._question, self._message.value, self._savings.children = None, "", ()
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
            self._question = question = recipe, self._hardware.value
            if is_known := question in self._answers:
                self._draw_answer(question)
            else:
                self._draw_unanswered(self._meanwhile_html(question) + note("Working out the forecast…"))
        self._data.show(recipe, self._form.find()[0])
        if not is_known:
            self._work(self._answer)

    def _check_again(self) -> None:
        with self._drawing:
            self._answers.clear()
        self._find_hardware.cache_clear()
        self._data.forget()
        self.show()

    def has_other_files(self) -> bool:
        return bool((question := self._question) and self._data.has_other_files(question[0]))

    def _work(self, job: Callable[[Question], None]) -> None:
        def attempt(question: Question) -> None:
            while question is self._question:
                try:
                    return job(question)
                except client.Closed:  # By a run, or by a start that came to nothing.
                    self._say(question, note(PUT_OFF + " Press “Check again” when it has ended." * on_colab()))
                    if on_colab():
                        return None
                    time.sleep(RETRY_S)
                except (InputError, RunError) as error:
                    if question is self._question:  # Or it was withdrawn.
                        self._say(question, note(in_panel_words(error), "bad"))
                    return None
            return None

        if asked := self._question:
            self._aside.do(lambda: attempt(asked))

    def _ask(self, job: str, recipe: Recipe, hardware_name: str, **arguments: Any) -> Any:
        if not (listing := self._data.name_listing(recipe)):  # The preview says why. The model is forecast without.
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
        answer = self._ask("estimate", recipe, hardware_name, advice=advice)
        worded = {name: list(map(in_panel_words, answer[name])) for name in ("advice", "reasons")}
        return Estimate.from_dict(answer | worded | {"verdict": in_panel_words(answer["verdict"])})

    def _answer(self, question: Question) -> None:
        """Advice can take longer than the figure, so it comes second. For a misfit it waits for “Make it fit”."""
        recipe, name = question
        estimate = self._estimate(name, recipe, "never")
        details = div("stack", costs_html(estimate), step_html(estimate))
        self._remember(question, estimate, details)
        if estimate.fits and question == self._question:
            with contextlib.suppress(RunError):  # A run has started, and the figure stands without advice.
                self._remember(question, self._estimate(name, recipe, "always"), details)

    def _remember(self, question: Question, estimate: Estimate, details: str) -> None:
        with self._drawing:
            self._answers[question] = estimate, details
            if question == self._question:
                self._draw_answer(question)

    def _make_it_fit(self, question: Question) -> None:
        recipe, name = question
        self._say(question, quiet("Looking for the least that must change…"))
        changes = changes_to_fit(recipe, functools.partial(self._estimate, name))
        if question == self._question:
            self._load(recipe.replace(**changes))
            described = ", ".join(
                f"“{SETTINGS[name].labelled(name)}” to {as_text(value)}" for name, value in changes.items()
            )
            self._message.value = note(f"Changed {described}." if changes else "Nothing has to change.")

    def _list_savings(self, question: Question) -> None:
        self._say(question, quiet("Running a dry step for each technique…"))
        savings = sorted(self._ask("savings", *question), key=lambda saving: -saving["saved_bytes"])
        with self._drawing:
            if question == self._question:
                self._message.value = quiet("What each would take off a step's peak, with nothing offloaded:")
                self._savings.children = [self._saving_row(question[0], **saving) for saving in savings]

    def _saving_row(self, recipe: Recipe, change: dict[str, Any], label: str, saved_bytes: int) -> Any:
        saved = f"<b>{format_bytes(saved_bytes)}</b>" if saved_bytes > 0 else quiet("nothing")
        text = HTML(div("spread", f"<span>{plain(in_panel_words(label))}</span>", saved), layout={"flex": "1"})
        return row(text, button("Use", lambda: self._load(recipe.replace(**change)), disabled=saved_bytes <= 0))

    def _say(self, question: Question, html: str) -> None:
        with self._drawing:
            if question != self._question:
                return
            if question in self._answers:
                self._message.value = html
            else:
                self._draw_unanswered(self._meanwhile_html(question) + html)

    def _meanwhile_html(self, question: Question) -> str:
        """Only a dry run knows the peak. Until it answers: this model's last forecast, faded, or its weights' size."""
        recipe, machine = question[0], self._find_hardware(question[1])
        for (asked, name), (estimate, _) in reversed(self._answers.items()):
            if (asked.model, name) == (recipe.model, question[1]):
                return div("stale", peak_html(estimate, "Device memory, before this change"))
        if not (entry := self._form.find()[1].entry):
            return ""
        limit_bytes = machine.gpu_bytes or machine.host_bytes
        return gauge("The weights alone, in 16 bits", {"weights": 2 * entry.parameters}, limit_bytes)

    def _draw_unanswered(self, html: str) -> None:
        """The last details stay, faded, so that the panel does not jump."""
        self._verdict.value = div("stack", html)
        self._details.add_class("nbmem-stale")
        self._form.show_decided(None, None)
        self._savings_button.disabled = True
        set_visible(self._fit_button, False)

    def _draw_answer(self, question: Question) -> None:
        estimate, details = self._answers[question] = self._answers.pop(question)
        self._verdict.value, self._details.value = verdict_html(estimate), details
        self._details.remove_class("nbmem-stale")
        self._form.show_decided(question[0], estimate.recipe)
        self._savings_button.disabled = False
        set_visible(self._fit_button, not estimate.fits)


def _is_training() -> bool:
    return any(worker.poll() is None for worker in list(workers.values()))


def changes_to_fit(recipe: Recipe, forecast: Callable[[Recipe, str], Estimate]) -> dict[str, Any]:
    """Plans with the memory settings at auto, then puts back each of the user's choices that can stay."""
    chosen = {name: value for name in MEMORY_SETTINGS if (value := getattr(recipe, name)) != "auto"}
    free = recipe.replace(**dict.fromkeys(chosen, "auto"))
    fastest = best = forecast(free, "if-unfit")
    if not fastest.fits:
        raise InputError(" ".join(["Even with the memory settings at auto, no plan fits.", *fastest.advice[1:]]))
    for name, value in chosen.items():
        kept = free.replace(**{name: value})
        attempt = best if getattr(best.recipe, name) == value else forecast(kept, "never")
        # Nearly anything fits with enough of it on disk, but no choice is worth keeping at that price.
        if attempt.fits and attempt.moved_bytes_per_step <= fastest.moved_bytes_per_step:
            free, best = kept, attempt
    return {name: getattr(best.recipe, name) for name, value in chosen.items() if getattr(best.recipe, name) != value}
