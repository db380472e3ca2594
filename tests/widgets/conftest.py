import pytest

import nbmem
from nbmem.api import client
from nbmem.ui.redrawing import Latest
from nbmem.widgets.forecast_view import ForecastView
from tests.ui.screen import Screen


@pytest.fixture(scope="module", autouse=True)
def forecaster_is_closed():
    yield
    client.free_memory()


@pytest.fixture(scope="module", autouse=True)
def libraries_are_imported(tiny):
    """They cannot be for the first time while the stand-in for google.colab is in place."""
    tiny("whisper")


@pytest.fixture
def open_panel(colab, monkeypatch, tmp_path):
    """As on Colab, where a change returns only once it is drawn."""
    monkeypatch.chdir(tmp_path)

    def open_panel(recipe=None):
        panel = nbmem.panel(recipe)
        return panel, Screen(panel._widget)

    return open_panel


@pytest.fixture
def before_any_answer(monkeypatch):
    """The panel as it is while its slow jobs have yet to run."""
    monkeypatch.setattr(Latest, "do", lambda self, job: None)


@pytest.fixture
def without_forecasts(monkeypatch):
    monkeypatch.setattr(ForecastView, "_work", lambda *_: None)
