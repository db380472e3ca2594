"""Runs the tutorials from the top, and saves them with their outputs: ./run regenerate [NAME ...]"""

import base64
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

from nbmem.errors import suggest
from nbmem.tutorials.packing import tutorials

WIDGET = "application/vnd.jupyter.widget-view+json"
PANEL_PICTURE = Path(__file__).parents[1] / "docs/quickstart-panel.png"
MOST_BYTES = 500_000


def regenerate(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=None, record_timing=False, coalesce_streams=True)
    notebook.metadata.pop("widgets", None)
    notebook.metadata["language_info"] = {"name": "python"}
    for cell in (cell for cell in notebook.cells if "outputs" in cell):
        # A widget is nothing without its kernel, and a library's warnings are no part of the lesson.
        cell.outputs = [
            one for one in cell.outputs if WIDGET not in one.get("data", {}) and one.get("name") != "stderr"
        ]
        if "panel" in cell.metadata.get("tags", ()):
            picture = {"image/png": base64.b64encode(PANEL_PICTURE.read_bytes()).decode()}
            caption = nbformat.v4.new_output(
                "stream", text="A picture of the panel. Run this cell for the panel itself."
            )
            cell.outputs = [caption, nbformat.v4.new_output("display_data", picture)]
    text = nbformat.writes(notebook).replace(f"{folder}/", "")
    if len(text.encode()) > MOST_BYTES:
        sys.exit(f"{path.name} would take {len(text.encode()):,} bytes. Show less, to stay under {MOST_BYTES:,}.")
    path.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    known = tutorials()
    for name in set(sys.argv[1:]) - known.keys():
        sys.exit(f"There is no tutorial called {name}. {suggest(name, known)}")
    for name in sys.argv[1:] or known:
        regenerate(known[name])
        print(f"{name}: {known[name].stat().st_size:,} bytes", flush=True)
