"""Imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. Those on one level do not know each other.
LAYERS = [
    *("__main__", "cli", "tutorials", "", "demo", "widgets", "api", "worker standalone", "ui", "forecast", "training"),
    *("techniques models", "runs", "data memory"),
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split(" ")}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "nbmem").rglob("*.py")
}


def imports_of(file):
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            found |= {one.name for one in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {whole if (whole := f"{node.module}.{one.name}") in FILES else node.module for one in node.names}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            found |= {one.value for one in node.args[:1] if isinstance(one, ast.Constant)}
    return found & FILES.keys()


IMPORTS = {module: imports_of(file) for module, file in FILES.items()}


def part_of(module):
    return [*module.split("."), ""][1]


def test_imports_point_down():
    def points_up(module, imported):
        above, below = part_of(module), part_of(imported)
        if above not in LEVELS:  # The files at the bottom may know each other.
            return below in LEVELS
        return above != below and LEVELS.get(below, len(LAYERS)) <= LEVELS[above]

    assert "nbmem.recipe" in IMPORTS["nbmem.cli"] and points_up("nbmem.recipe", "nbmem.cli")
    assert [(module, one) for module, imported in IMPORTS.items() for one in imported if points_up(module, one)] == []


def test_no_import_goes_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_the_notebooks_side_never_imports_torch():
    light = [
        one for one in FILES if part_of(one) in ("cli", "widgets", "api", "ui", "runs", "data") or one.endswith(".spec")
    ]
    script = f"import sys, {', '.join(light)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


def test_the_source_is_plain_python():
    """No list or string is multiplied by a truth value, and walruses stay rare."""

    def is_truth_value(node):
        is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        is_cast = isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"
        is_named_so = ast.unparse(node).rpartition(".")[2].lstrip("_").startswith(("is_", "has_"))
        return isinstance(node, ast.Compare | ast.BoolOp) or is_negation or is_cast or is_named_so

    def is_text_or_list(node):
        is_text = isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
        return is_text or isinstance(node, ast.List | ast.Tuple)

    def multiplies_by_truth(node):
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return False
        return is_text_or_list(node.left) and is_truth_value(node.right)

    assert multiplies_by_truth(ast.parse("['a'] * (b > 1)", mode="eval").body)
    nodes = [(module, node) for module, file in FILES.items() for node in ast.walk(ast.parse(file.read_text()))]
    assert [(module, node.lineno) for module, node in nodes if multiplies_by_truth(node)] == []
    assert sum(isinstance(node, ast.NamedExpr) for _, node in nodes) < 120
