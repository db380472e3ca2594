"""A real JupyterLab on loopback, and a headless Chromium that uses it as a person would."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import nbmem.recipe
from nbmem.models import catalog
from nbmem.widgets.form import FIRST_SCREEN
from nbmem.widgets.plain_words import topic_of

REPOSITORY = Path(__file__).parents[2]
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE_MS = int(os.environ.get("NBMEM_PATIENCE_MS", 400_000))  # Only a failure waits this long.
COLAB_KERNEL = os.environ.get("NBMEM_COLAB_KERNEL")
NEEDS_COLAB_KERNEL = pytest.mark.skipif(not COLAB_KERNEL, reason="needs NBMEM_COLAB_KERNEL: see colab-kernel.txt")
KERNELS = (
    pytest.param(None, id="ipywidgets8"),
    pytest.param(COLAB_KERNEL, id="ipywidgets7", marks=[pytest.mark.slow, NEEDS_COLAB_KERNEL]),
)
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # So that cells out of view are in the page too.
}


def write_notebook(path, sources):
    """`sources` has the code of each cell, by its tag."""
    cells = [nbformat.v4.new_code_cell(source, metadata={"tags": [tag]}) for tag, source in sources.items()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    return path


@contextlib.contextmanager
def open_browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0) as browser,
    ):
        yield browser


@contextlib.contextmanager
def open_notebook(notebook, packages=None, kernel_environment=None, theme="JupyterLab Light", height=800):
    """`packages` is a folder of packages that the kernel takes before those of this environment."""
    home = notebook.parent / ".jupyter"
    paths = os.pathsep.join(map(str, filter(None, [packages, REPOSITORY])))
    kernel = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "env": {"PYTHONPATH": paths, "IPYTHONDIR": str(home / "ipython")} | (kernel_environment or {}),
        "display_name": "Python 3",
        "language": "python",
    }
    _write_json(home / "data/kernels/python3/kernel.json", kernel)
    for name, values in (SETTINGS | {"apputils-extension/themes": {"theme": theme}}).items():
        _write_json(home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings", values)
    data = [home / "data", *([Path(packages, "share/jupyter")] if packages else [])]
    with _server(notebook.parent, home, os.pathsep.join(map(str, data))) as (url, token), open_browser() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": height})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())  # Whether to leave a page with unsaved changes.
        page.goto(f"{url}doc/tree/{notebook.name}?token={token}")
        expect(page.locator(".jp-StatusBar-Widget, #jp-main-statusbar")).to_contain_text("| Idle")
        try:
            yield Notebook(page, notebook)
        finally:
            page.screenshot(path=home / "last.png")  # To see what a failed test saw.


class Notebook:
    def __init__(self, page, path):
        self.page = page
        self.path = path
        cells = json.loads(path.read_bytes())["cells"]
        self._places = {tag: place for place, cell in enumerate(cells) for tag in cell["metadata"].get("tags", ())}

    def cell(self, tag):
        return self.page.locator(".jp-Cell").nth(self._places[tag])

    def menu(self, title, command):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        self.page.locator(f".lm-Menu [data-command='{command}']").click()

    def run_cell(self, tag, wait=True):
        cell = self.cell(tag)
        prompt = cell.locator(".jp-InputPrompt").first
        earlier = prompt.inner_text()
        prompt.click()
        expect(cell).to_contain_class("jp-mod-active")
        self.page.locator("[data-command='notebook:run-cell-and-select-next']").first.click()
        expect(prompt).not_to_have_text(earlier)
        if wait:
            expect(prompt).not_to_contain_text("*")
        return cell

    def interrupt(self):
        self.page.locator("[data-command='notebook:interrupt-kernel']").first.click()

    def save(self):
        saved_at_ns = self.path.stat().st_mtime_ns
        self.menu("File", "docmanager:save")
        while self.path.stat().st_mtime_ns == saved_at_ns:
            self.page.wait_for_timeout(100)

    def reload(self):
        self.save()
        self.page.reload()

    def reopen(self):
        """Closes the notebook within the page, which leaves its kernel running."""
        self.save()
        self.menu("File", "application:close")
        discard = self.page.get_by_role("button", name="Discard")
        launcher = self.page.locator(".jp-Launcher")
        expect(discard.or_(launcher).first).to_be_visible()
        if discard.count():
            discard.click()
        expect(self.page.locator(".jp-Cell")).to_have_count(0)
        listed = self.page.locator(".jp-DirListing-item", has_text=self.path.name)
        if not listed.is_visible():
            self.page.locator(".jp-SideBar [data-id='filebrowser']").click()
        listed.dblclick()

    def restart_kernel(self):
        self.menu("Kernel", "kernelmenu:restart")
        self.page.locator(".jp-Dialog .jp-mod-accept").click()

    def part(self, name):
        return self.page.locator(f".nbmem-{name}").last

    def shown(self, name):
        """The one that is in view: a summary is there twice, as a widget and as the copy that is saved."""
        return self.page.locator(f".nbmem-{name}:visible")

    def unfold(self, label):
        if "▸" in self.button(label).inner_text():
            self.press(label)

    def code(self):
        self.unfold("Save, load or copy the recipe")
        return self.part("code")

    def field(self, setting):
        """Opens "More settings" and the setting's topic, if that is where it is."""
        expect(self.part("set-model")).to_be_visible()
        if setting not in FIRST_SCREEN:
            declared = catalog.all_options() | nbmem.recipe.SETTINGS
            self.unfold("More settings")
            self.unfold(topic_of(setting, declared[setting], setting not in nbmem.recipe.SETTINGS))
        return self.part(f"set-{setting}")

    def choose(self, setting, choice):
        """`choice` is how the entry of the list begins."""
        choices = self.field(setting).locator("select")
        words = r"\s".join(map(re.escape, choice.split()))  # A list's spaces are no-break ones.
        entry = choices.locator("option", has_text=re.compile(rf"^{words}(\W|$)")).first
        choices.select_option(label=entry.text_content())

    def type(self, setting, text):
        box = self.field(setting).locator("input")
        box.fill(str(text))
        box.blur()

    def button(self, label):
        whole = re.compile(rf"^\W*{re.escape(label)}\s*$")
        return self.page.locator(".nbmem button:visible", has_text=whole).last

    def press(self, label):
        self.button(label).click()

    def upload(self, *files, label="Upload files"):
        expect(self.page.locator(".nbmem-uploader[data-sending]")).to_have_count(0)
        with self.page.expect_file_chooser() as choosing:
            self.page.locator(".nbmem-data-picker button", has_text=label).last.click()
        choosing.value.set_files(files)


@contextlib.contextmanager
def _server(root, home, data_path):
    token = secrets.token_hex()
    environment = os.environ | {
        "JUPYTER_TOKEN": token,
        "JUPYTER_PATH": data_path,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None", "--LanguageServerManager.autodetect=0"]
    with (home / "server.log").open("wb") as log:
        server = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log)
    try:
        while not list(home.glob("runtime/jpserver-*-open.html")):  # Written after the file that holds the address.
            assert server.poll() is None, (home / "server.log").read_text()
            time.sleep(0.2)
        yield json.loads(next(home.glob("runtime/jpserver-*.json")).read_bytes())["url"], token
    finally:
        server.terminate()
        server.wait()


def _write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))
