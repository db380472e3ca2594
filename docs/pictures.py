"""Takes the docs' pictures, in a real browser and of a real run: python -m docs.pictures"""

import re
import tempfile
from pathlib import Path

from PIL import Image

from tests.ui.lab import expect, open_notebook, write_notebook

CELL = """\
import nbmem.tutorials
data = nbmem.tutorials.real_data("digits")
panel = nbmem.panel(nbmem.Recipe("whisper-large-v3", data=data, options={"language": "en"}))"""


def save(part, name: str) -> None:
    part.screenshot(path=(path := Path(__file__).with_name(name)))
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path, optimize=True)


with tempfile.TemporaryDirectory() as folder:
    path = write_notebook(Path(folder, "panel.ipynb"), {"panel": CELL})
    with open_notebook(path, height=2000) as notebook:
        cell = notebook.run_cell("panel")
        notebook.part("hardware").locator("select").select_option(label="a free Colab T4")
        expect(notebook.part("verdict")).to_contain_text("It fits a free Colab T4")
        expect(notebook.part("costs")).to_contain_text(re.compile(r"LoRA\d"))
        save(cell.locator(".nbmem.widget-box"), "panel.png")

        notebook.choose("model", "whisper-tiny")
        notebook.choose("train", "only its decoder")
        expect(notebook.part("details")).to_contain_text("of 37.8 M")
        expect(notebook.part("costs")).to_contain_text(re.compile(r"LoRA\d"))
        save(cell.locator(".nbmem.widget-box"), "quickstart-panel.png")

        notebook.choose("train", "the whole model")
        notebook.choose("pack", "true")
        for name, value in {"steps": 30, "batch_size": 1, "lr": 5e-5}.items():
            notebook.type(name, value)
        expect(notebook.code()).to_contain_text("lr=5e-05")
        notebook.press("Start")
        expect(notebook.part("progress")).to_contain_text(re.compile(r"step [23]\d of"))
        notebook.page.add_style_tag(content=".widget-html.nbmem-outputs { display: none }")
        save(notebook.part("on-screen"), "live.png")
