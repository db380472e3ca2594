"""Runs a command on the simulated GPU, and fails if the command fails or leaves faults."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests import simulated_gpu

if simulated_gpu.why_not():
    sys.exit(simulated_gpu.why_not())
if len(sys.argv) < 2:
    sys.exit(simulated_gpu.__doc__)
with tempfile.TemporaryDirectory() as scratch:
    environment = simulated_gpu.environment(Path(scratch))
    status = subprocess.run(sys.argv[1:], env=environment).returncode
    faults = simulated_gpu.faults(environment["SIMULATED_GPU_FAULTS"])
print("Faults on the simulated GPU:", *faults or ["none"], sep="\n  ", file=sys.stderr)
if status:
    sys.exit(status)
if faults:
    sys.exit(1)
