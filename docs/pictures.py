"""Takes the README's two pictures, in a real browser and of a real run: python -m docs.pictures"""

import re
import tempfile
from pathlib import Path

import nbformat
from PIL import Image

from tests.ui.lab import expect, open_notebook

CELL = """\
import nbmem.tutorials
data = nbmem.tutorials.real_data("digits")
panel = nbmem.panel(nbmem.Recipe("whisper-large-v3", data=data, max_hours=2, options={"language": "en"}))"""


def save(part, name: str) -> None:
    part.screenshot(path=(path := Path(__file__).with_name(name)))
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


with tempfile.TemporaryDirectory() as folder:
    cells = [nbformat.v4.new_code_cell(CELL, metadata={"tags": ["panel"]})]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path := Path(folder, "panel.ipynb"))
    with open_notebook(path, height=1700) as notebook:
        cell = notebook.run_cell("panel")
        notebook.part("hardware").locator("select").select_option(label="a free Colab T4")
        expect(notebook.part("verdict")).to_contain_text("It fits a free Colab T4")
        expect(notebook.part("verdict")).to_contain_text("Whisper pads")  # The advice comes last.
        save(cell.locator(".nbmem.widget-box"), "panel.png")

        notebook.choose("model", "whisper-tiny")
        notebook.press("More settings")
        for name, value in {"steps": 40, "batch_size": 2, "lr": 3e-5}.items():
            notebook.type(name, value)
        expect(notebook.part("code")).to_contain_text("lr=3e-05")
        notebook.press("Start")
        expect(notebook.part("progress")).to_contain_text(re.compile(r"step 3\d of"))
        notebook.page.add_style_tag(content=".nbmem-samples, .nbmem-progress .nbmem-stack > * + * { display: none }")
        save(notebook.part("progress").locator(".."), "live.png")
