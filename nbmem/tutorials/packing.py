"""A tutorial with nbmem inside it, so that one uploaded file is enough."""

import base64
import hashlib
import importlib.metadata
import io
import json
import os
import textwrap
import tomllib
import zipfile
from pathlib import Path

import nbmem
from nbmem.errors import InputError, suggest
from nbmem.files import write_text_atomically, writing_to

PACKAGE = Path(nbmem.__file__).parent
NOTEBOOKS = PACKAGE / "tutorials" / "notebooks"  # In a checkout, a link to the notebooks at its root.
UNPACK = '''\
# @title This notebook carries nbmem inside it. The next cell installs it.
import base64
import pathlib

wheel = """
{text}
"""
pathlib.Path("{name}").write_bytes(base64.b64decode(wheel))
del wheel'''


def tutorials() -> dict[str, Path]:
    """By name: `01_quickstart.ipynb` is `quickstart`."""
    return {path.stem.partition("_")[2].replace("_", "-"): path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}


def write_self_contained(name: str, out: Path) -> Path:
    known = tutorials()
    if not (path := known.get(name) or next((one for one in known.values() if name in (one.stem, one.name)), None)):
        raise InputError(f"There is no tutorial called {name}. {suggest(name, known)}")
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Name a new file, so that nothing is overwritten.")
    notebook = json.loads(path.read_bytes())
    text = "\n".join(textwrap.wrap(base64.b64encode(wheel := _wheel()).decode(), 4000))
    build = f"0{hashlib.sha256(wheel).hexdigest()[:8]}"  # In its name, so that it overwrites no wheel of the user's.
    source = UNPACK.format(text=text, name=f"nbmem-{nbmem.__version__}-{build}-py3-none-any.whl")
    hidden = {"cellView": "form", "jupyter": {"source_hidden": True}}
    cell = {"cell_type": "code", "id": "wheel", "metadata": hidden, "source": source}
    notebook["cells"].insert(1, cell | {"execution_count": None, "outputs": []})
    with writing_to(out):
        write_text_atomically(out, json.dumps(notebook, indent=1))
    return out


def _wheel() -> bytes:
    """Of the package that is running. pip could build one only from a checkout, and only with a network."""
    info = f"nbmem-{nbmem.__version__}.dist-info"
    contents = {path: path.read_bytes() for path in PACKAGE.rglob("*.py") if NOTEBOOKS not in path.parents}
    contents |= {path: _without_outputs(path) for path in tutorials().values()}
    files = {path.relative_to(PACKAGE.parent).as_posix(): content for path, content in contents.items()}
    needs = "".join(f"Requires-Dist: {need}\n" for need in _requirements())
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: nbmem\nVersion: {nbmem.__version__}\n{needs}".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: nbmem\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nnbmem = nbmem.cli:main\n"
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _without_outputs(path: Path) -> bytes:
    notebook = json.loads(path.read_bytes())
    for cell in notebook["cells"]:
        cell |= {"outputs": [], "execution_count": None} if "outputs" in cell else {}
    return json.dumps(notebook).encode()


def _requirements() -> list[str]:
    if NOTEBOOKS.is_symlink():
        return tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    return [need for need in importlib.metadata.requires("nbmem") or [] if "extra ==" not in need]


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
