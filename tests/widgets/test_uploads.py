"""The kernel's end of an upload, and the list of uploads. The page's end is tested in a browser."""

from pathlib import Path

import pytest

from nbmem import Recipe, places
from nbmem.api import launch
from nbmem.runs.folder import RunFolder
from nbmem.widgets import data_view

pytest_plugins = ["tests.services"]
pytestmark = pytest.mark.usefixtures("without_forecasts")


def table(rows, header="question,answer", word="Word"):
    return "\n".join([header, *(f"{word} {row}?,Answer {row}" for row in range(rows))]).encode()


@pytest.fixture
def open_for_text(open_panel, monkeypatch):
    monkeypatch.setattr(data_view, "_as_tokenized", lambda recipe, html: html)
    return lambda **settings: open_panel(Recipe("smollm2-135m", **settings))


def files_here():
    return sorted(str(file) for file in Path("uploads").rglob("*") if file.is_file() and file.name[0] != ".")


def test_a_mended_file_replaces_its_namesake_and_either_of_two_can_go(open_for_text):
    panel, screen = open_for_text()
    screen.upload({"qa.csv": table(30, header="foo,bar")})
    assert "foo" in screen.text("data") and "30 examples" not in screen.text("data")
    screen.upload({"qa.csv": table(30)})
    assert "30 examples" in screen.text("data") and "foo" not in screen.text("data")
    assert screen.text("picked") == "Replaced qa.csv."
    screen.upload({"<b>more.csv": table(12, word="Other")})
    assert "42 examples" in screen.text("data") and "2 files uploaded" in screen.text("uploads")

    panel, screen = open_for_text(data=panel.recipe.data)  # A new panel lists them too.
    Path("uploads/1/mine.md").write_text("Put here by hand.")
    listed = screen.part("uploads").children[1].children[0]
    assert [name for _, name in listed.options] == ["<b>more.csv", "qa.csv"]
    listed.value = ["qa.csv"]
    screen.press("Remove the selected")
    assert files_here() == ["uploads/1/<b>more.csv", "uploads/1/mine.md"] and "1 file uploaded" in screen.text(
        "uploads"
    )
    screen.press("Remove all")
    assert files_here() == ["uploads/1/mine.md"] and panel.recipe.data is None and not screen.text("uploads")


def test_a_table_of_classes_with_an_unknown_name_is_asked_about(open_for_text):
    panel, screen = open_for_text()
    rows = [f"My order {row} is late,{('billing', 'shipping')[row % 2]}" for row in range(30)]
    screen.upload({"tickets.csv": "\n".join(["Message,Category", *rows]).encode()})
    screen.press("Choose")
    assert panel.recipe.columns == "Message=prompt" and "Category as answer" in screen.text("data")


def test_a_folder_keeps_its_layout_and_its_table_can_be_replaced_alone(open_for_text):
    _, screen = open_for_text()
    screen.upload({"mine/qa.csv": table(20), "mine/.DS_Store": b"clutter"})
    screen.upload({"qa.csv": table(25)})
    assert files_here() == ["uploads/1/mine/qa.csv"] and "25 examples" in screen.text("data")
    assert not Path("uploads/1/mine/.DS_Store").exists()


@pytest.mark.parametrize(
    "name", ["../outside.csv", "a/../../outside.csv", "C:\\outside.csv", "nul\0.csv", "\ud800.csv"]
)
def test_a_name_that_cannot_be_kept_is_refused_with_all_of_its_upload(open_for_text, name):
    panel, screen = open_for_text()
    assert "Rename it" in screen.upload({"good.csv": table(5), name: table(5)})
    assert not list(Path().rglob("*.csv")) and panel.recipe.data is None
    assert screen.upload({"good.csv": table(5)}) == "" and files_here() == ["uploads/1/good.csv"]


def test_an_upload_that_is_broken_off_or_too_large_changes_nothing(open_for_text):
    _, screen = open_for_text()
    screen.upload({"qa.csv": table(20)})
    assert "Uploading" in screen.upload({"qa.csv": table(30)}, is_last=False)
    assert "Free some space" in screen.upload({"qa.csv": table(40)}, total_bytes=2 * places.free_bytes("."))
    assert Path("uploads/1/qa.csv").read_bytes() == table(20) and [one.name for one in Path("uploads").iterdir()] == [
        "1"
    ]


def test_an_upload_replaces_no_file_that_was_put_there_by_hand(open_for_text):
    _, screen = open_for_text()
    screen.upload({"qa.csv": table(20)})
    Path("uploads/1/more.csv").write_text("mine")
    assert "is no upload" in screen.upload({"more.csv": table(5)})
    assert Path("uploads/1/more.csv").read_text() == "mine"


@pytest.mark.parametrize("setting", ["data", "validation_data"])
def test_uploads_stay_as_they_are_while_a_run_reads_them(open_for_text, setting):
    panel, screen = open_for_text()
    screen.upload({"qa.csv": table(20)})
    Path("other.csv").write_bytes(table(20, word="Other"))
    paths = {"data": "other.csv", setting: Path("uploads/1").absolute()}
    with launch.begin(panel.recipe.replace(**paths), RunFolder("runs/busy")):
        assert "runs/busy is training" in screen.upload({"qa.csv": table(30)})
        screen.press("Remove all")
        assert "runs/busy is training" in screen.text("picked")
    assert Path("uploads/1/qa.csv").read_bytes() == table(20)
