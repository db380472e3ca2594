"""Stands in for the `colab` and `kaggle` commands: python stand_in.py colab|kaggle ARGUMENTS...

It keeps the rules and the traps of the real ones, and reaches no service. A notebook's cells really run, in a folder
that stands for the runtime. There `pip` only checks the archive, and `nbmem` only writes a report.

STAND_IN_HOME is its folder.
STAND_IN_TROUBLE may be one of: no-quota, install-fails, check-fails, other-gpu, no-gpu, cut-off.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["STAND_IN_HOME"])
TROUBLE = os.environ.get("STAND_IN_TROUBLE")
DOCTOR_TAKES_S = 3 * 3600
PIP = """
import os, pathlib, sys, tarfile
assert os.environ["HAS_INTERNET"] == "True" and os.environ.get("STAND_IN_TROUBLE") != "install-fails"
assert {"nbmem/pyproject.toml", "nbmem/nbmem/api/model_trial.py"} <= set(tarfile.open(sys.argv[-1]).getnames())
pathlib.Path("installed").touch()
"""
NBMEM = """
import json, os, pathlib, sys
assert pathlib.Path("installed").exists(), "No module named nbmem"
ok = os.environ.get("STAND_IN_TROUBLE") != "check-fails"
names = sys.argv[sys.argv.index("--models") + 1 :] or ["the defaults"]
models = [{"name": name, "ok": ok, "note": "" if ok else "A loss was not finite."} for name in names]
report = {"ok": ok, "machine": {"device": os.environ["GPU"]}, "checks": [], "models": models}
pathlib.Path(sys.argv[sys.argv.index("--report") + 1]).write_text(json.dumps(report))
sys.exit(not ok)
"""


def run_cells(notebook, runtime, gpu, has_internet, stops_at_failure):
    """Run a notebook's code in `runtime`, and return whether every cell succeeded."""
    tools = HOME / "tools"
    for package, source in (("pip", PIP), ("nbmem", NBMEM)):
        (tools / package).mkdir(parents=True, exist_ok=True)
        (tools / package / "__init__.py").touch()
        (tools / package / "__main__.py").write_text(source)
    if gpu and TROUBLE != "no-gpu":
        (tools / "nvidia-smi").touch(0o755)
    environment = os.environ | {"PATH": str(tools), "PYTHONPATH": str(tools), "TMPDIR": str(HOME)}
    environment |= {"GPU": "L4" if TROUBLE == "other-gpu" else str(gpu), "HAS_INTERNET": str(has_internet)}
    succeeded = True
    for cell in json.loads(Path(notebook).read_text())["cells"]:
        if cell["cell_type"] == "code" and (succeeded or not stops_at_failure):
            ran = subprocess.run([sys.executable, "-"], input=cell["source"], text=True, cwd=runtime, env=environment)
            succeeded &= ran.returncode == 0
    return succeeded


def colab(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=["new", "exec", "download", "stop"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("-s", required=True)
    parser.add_argument("-f")
    parser.add_argument("--gpu")
    parser.add_argument("--timeout", type=float, default=30)
    arguments = parser.parse_intermixed_args(argv)
    runtime = HOME / "runtimes" / arguments.s
    if arguments.verb == "new":
        if TROUBLE == "no-quota":
            sys.exit("HTTP 400")
        runtime.mkdir(parents=True)
        is_misspelt = arguments.gpu not in (None, "T4", "L4")
        (runtime / "gpu").write_text("A100" if is_misspelt else arguments.gpu or "")
    elif not runtime.exists():
        sys.exit(f"Session '{arguments.s}' not found.")
    elif arguments.verb == "exec":
        if arguments.timeout < DOCTOR_TAKES_S:
            sys.exit("Timed out.")
        run_cells(arguments.f, runtime, (runtime / "gpu").read_text(), has_internet=True, stops_at_failure=False)
        sys.exit("The connection was lost." if TROUBLE == "cut-off" else 0)  # A failed cell does not show here.
    elif arguments.verb == "download":
        remote, local = arguments.paths
        shutil.copyfile(runtime / Path(remote).relative_to("/content"), local)  # One file, and no folder.
    else:
        shutil.rmtree(runtime)


def kaggle(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("group", choices=["kernels"])
    parser.add_argument("verb", choices=["init", "push", "status", "output"])
    parser.add_argument("kernel", nargs="?")
    parser.add_argument("-p", type=Path)
    parser.add_argument("-t", type=int)
    parser.add_argument("--accelerator")
    parser.add_argument("--file-pattern", default="")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.verb == "init":
        (arguments.p / "kernel-metadata.json").write_text(json.dumps({"id": "someone/INSERT_KERNEL_SLUG_HERE"}))
    elif arguments.verb == "push":
        print(push(arguments))  # A refusal exits with 0 too.
    elif arguments.verb == "status":
        states = HOME / "kernels" / arguments.kernel / "states"
        state, *later = states.read_text().split()
        states.write_text(" ".join(later or [state]))
        print(f'{arguments.kernel} has status "KernelWorkerStatus.{state}"')
    else:
        runtime = HOME / "kernels" / arguments.kernel
        if len((runtime / "states").read_text().split()) == 1:  # There is no output before the end.
            for file in runtime.iterdir():
                if re.search(arguments.file_pattern, file.name):
                    shutil.copy(file, arguments.p)


def push(arguments):
    metadata = json.loads((arguments.p / "kernel-metadata.json").read_text())
    notebook = arguments.p / metadata["code_file"]
    owner, slug = metadata["id"].split("/")
    assert owner == "someone" and slug == metadata["title"] and metadata["kernel_type"] == "notebook"
    assert metadata["is_private"] and arguments.t, "It would be public, or nothing could stop it."
    if TROUBLE == "no-quota":
        return "Kernel push error: Maximum weekly GPU quota reached."
    if notebook.stat().st_size >= 10**6:
        return "Kernel push error: The kernel source must be less than 1 megabytes in size."
    gpu = None
    if metadata.get("enable_gpu"):
        gpu = "T4" if arguments.accelerator == "NvidiaTeslaT4" else "P100"
    runtime = HOME / "kernels" / metadata["id"]
    runtime.mkdir(parents=True)
    has_internet = metadata.get("enable_internet", False)
    succeeded = arguments.t >= DOCTOR_TAKES_S and run_cells(notebook, runtime, gpu, has_internet, stops_at_failure=True)
    end = "COMPLETE" if succeeded else "ERROR"
    (runtime / "states").write_text(f"QUEUED RUNNING RUNNING {'CANCEL_ACKNOWLEDGED' if TROUBLE == 'cut-off' else end}")
    return "Kernel version 1 successfully pushed."


if __name__ == "__main__":
    {"colab": colab, "kaggle": kaggle}[sys.argv[1]](sys.argv[2:])
