"""Outputs as GitHub and a notebook that is not trusted show them: with no styles, classes or scripts."""

import io
import re
from html import escape

import nbformat
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import nbmem
from nbmem.tutorials import charts
from nbmem.tutorials.packing import tutorials
from nbmem.ui.elements import COLOURS, bar, page
from nbmem.ui.summary import summary_html

lab = pytest.importorskip("tests.ui.lab", reason="needs playwright")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not lab.CHROMIUM, reason="needs Chromium")]

KEPT_ATTRIBUTES = {"src", "alt", "width", "height", "align", "cellpadding", "href", "controls"}
SIZES = "all => all.map(one => [one.naturalWidth ? one.clientWidth : 0, one.clientHeight])"
CELLS_OF_FIRST_ROWS = "all => all.map(table => [...table.rows[0].cells].map(cell => cell.offsetLeft))"


@pytest.fixture(scope="module")
def browser():
    with lab.open_browser() as opened:
        yield opened


def stripped(markup):
    soup = BeautifulSoup(markup, "html.parser")
    for tag in soup(["style", "script", "svg"]):
        tag.decompose()
    for tag in soup(True):
        tag.attrs = {name: value for name, value in tag.attrs.items() if name in KEPT_ATTRIBUTES}
    return str(soup)


def outputs_of(notebook):
    for output in (one for cell in notebook.cells for one in cell.get("outputs", ())):
        data = output.get("data", {})
        if "text/html" in data:
            yield data["text/html"]
        elif "image/png" in data:
            yield f'<img src="data:image/png;base64,{data["image/png"]}">'
        else:
            yield f"<pre>{escape(output.get('text') or data.get('text/plain', ''))}</pre>"


def see_bars_keys_and_tables(browser, outputs, picture, has_only_plots=False):
    """Also writes what it saw to `picture`, for a person to look at."""
    shown = browser.new_page(viewport={"width": 900, "height": 600})
    shown.set_content("<hr>".join(map(stripped, outputs)))
    colours = Image.open(io.BytesIO(shown.screenshot(path=picture, full_page=True))).convert("RGB").getcolors(2**24)
    assert COLOURS["weights"] in {"#{:02x}{:02x}{:02x}".format(*rgb) for _, rgb in colours}
    assert not any(re.search(r'style="[^"]*(background|grid)', markup) for markup in outputs), "It rests on a style."

    bars = shown.locator("img[alt^='A bar']").evaluate_all(SIZES)
    keys = shown.locator("img[alt='■']").evaluate_all(SIZES)
    tables = shown.locator("table:visible").evaluate_all(CELLS_OF_FIRST_ROWS)
    assert (bars and tables) or has_only_plots
    assert all(width > 200 and 5 < height < 30 for width, height in bars)
    assert keys and all(5 < width == height < 20 for width, height in keys)
    assert all(len(set(lefts)) == len(lefts) > 1 for lefts in tables)
    assert not re.findall(r"[A-Za-z]\d[\d.]* [KMG]iB|[KMG]iB[A-Za-z]", shown.inner_text("body")), "Words run together."
    shown.close()


@pytest.mark.parametrize("name", tutorials())
def test_a_saved_notebook_keeps_its_bars_keys_and_tables(browser, name, tmp_path):
    notebook = nbformat.read(tutorials()[name], as_version=4)
    see_bars_keys_and_tables(browser, list(outputs_of(notebook)), tmp_path / f"{name}.png", name == "your-own-model")


def test_so_do_fresh_outputs(browser, tiny, train_here, tmp_path):
    run = train_here(tiny("whisper"))
    stage = charts._Stage("Plain training", run.forecast, run.peak_bytes)
    waterfall = charts._stage_html(stage, run.peak_bytes // 2, run.forecast.peak_bytes)
    outputs = [run.forecast._repr_html_(), page(summary_html(nbmem.Run(run.folder))), waterfall]
    see_bars_keys_and_tables(browser, outputs, tmp_path / "fresh.png")


def test_a_bar_is_drawn_to_scale(browser):
    shown = browser.new_page()
    shown.set_content(stripped(bar({"weights": 2, "activations": 1}, 4)))
    picture = Image.open(io.BytesIO(shown.locator("img").screenshot())).convert("RGB")
    row = ["#{:02x}{:02x}{:02x}".format(*picture.getpixel((left, 8))) for left in range(picture.width)]
    assert [row.count(COLOURS[name]) / len(row) for name in ("weights", "activations")] == [0.5, 0.25]
