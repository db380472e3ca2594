"""Embedding nbmem's wheel in a tutorial notebook, so that uploading that one file to Colab is enough."""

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
    """Return the tutorials' files by their names: `01_quickstart.ipynb` is `quickstart`."""
    return {path.stem.partition("_")[2].replace("_", "-"): path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}


def write_self_contained(name: str, out: Path) -> Path:
    """Write a tutorial to `out`, with a hidden cell that holds nbmem's wheel. Return `out`."""
    notebook = json.loads(_find_tutorial(name).read_bytes())
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Name a new file, so that nothing is overwritten.")
    wheel = build_wheel()
    # The wheel's name has its hash as the build tag, so that unpacking it overwrites no wheel of the user's.
    build_tag = f"0{hashlib.sha256(wheel).hexdigest()[:8]}"
    source = UNPACK.format(
        text="\n".join(textwrap.wrap(base64.b64encode(wheel).decode(), 4000)),
        name=f"nbmem-{nbmem.__version__}-{build_tag}-py3-none-any.whl",
    )
    cell: dict[str, object] = {
        "cell_type": "code",
        "id": "wheel",
        "metadata": {"cellView": "form", "jupyter": {"source_hidden": True}},
        "source": source,
        "execution_count": None,
        "outputs": [],
    }
    notebook["cells"].insert(1, cell)
    with writing_to(out):
        write_text_atomically(out, json.dumps(notebook, indent=1))
    return out


def build_wheel() -> bytes:
    """Return a wheel of the package that is running. pip could build one only from a checkout, and with a network."""
    contents = {path: path.read_bytes() for path in PACKAGE.rglob("*.py") if NOTEBOOKS not in path.parents}
    contents |= {path: _without_outputs(path) for path in tutorials().values()}
    files = {path.relative_to(PACKAGE.parent).as_posix(): content for path, content in contents.items()}

    info = f"nbmem-{nbmem.__version__}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in _requirements())
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: nbmem\nVersion: {nbmem.__version__}\n{needs}".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: nbmem\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nnbmem = nbmem.cli:main\n"
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _find_tutorial(name: str) -> Path:
    known = tutorials()
    for short_name, path in known.items():
        if name in (short_name, path.stem, path.name):
            return path
    raise InputError(f"There is no tutorial called {name}. {suggest(name, known)}")


def _without_outputs(path: Path) -> bytes:
    notebook = json.loads(path.read_bytes())
    for cell in notebook["cells"]:
        if "outputs" in cell:
            cell.update(outputs=[], execution_count=None)
    return json.dumps(notebook).encode()


def _requirements() -> list[str]:
    is_checkout = NOTEBOOKS.is_symlink()
    if is_checkout:
        return tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    return [need for need in importlib.metadata.requires("nbmem") or [] if "extra ==" not in need]


def _digest(content: bytes) -> str:
    """Return a file's hash as a wheel's RECORD writes it."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
