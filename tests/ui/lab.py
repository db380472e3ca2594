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

import pytest
from playwright.sync_api import expect, sync_playwright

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
    with (
        _server(notebook.parent, home, os.pathsep.join(map(str, data))) as (url, token),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": height})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.goto(f"{url}doc/tree/{notebook.name}?token={token}")
        expect(page.locator(".jp-StatusBar-Widget, #jp-main-statusbar")).to_contain_text("| Idle")
        yield Notebook(page, json.loads(notebook.read_bytes())["cells"])


class Notebook:
    def __init__(self, page, cells):
        self.page = page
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

    def part(self, name):
        return self.page.locator(f".nbmem-{name}").last

    def choose(self, setting, choice):
        self.part(f"set-{setting}").locator("select").select_option(label=choice)

    def type(self, setting, text):
        box = self.part(f"set-{setting}").locator("input")
        box.fill(str(text))
        box.blur()

    def button(self, label):
        whole = re.compile(rf"^\W*{re.escape(label)}\s*(\(\d+\))?$")  # An upload's button counts its files.
        return self.page.locator(".nbmem button:visible", has_text=whole).last

    def press(self, label):
        self.button(label).click()

    def upload(self, *files):
        with self.page.expect_file_chooser() as choosing:
            self.press("Upload")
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
