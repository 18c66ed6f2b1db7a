"""What Triton makes of the kernels for real GPUs, none of which is needed."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_every_kernel_compiles_for_a100_and_h100_and_no_step_waits_midway(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in ("DISABLE_PTXAS_OPT", "TRITON_DISABLE_LINE_INFO"):
        monkeypatch.setenv(name, "1")  # quicker, and neither has a bearing on shared memory
    command = [sys.executable, "-m", "tests.kernels.dry_run"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
