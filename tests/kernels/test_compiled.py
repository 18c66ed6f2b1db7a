"""What Triton makes of the kernels for real GPUs, none of which is needed."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_without_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # quicker

    def run(program):
        command, root = (
            [sys.executable, "-m", f"tests.kernels.{program}"],
            Path(__file__).parents[2],
        )
        result = subprocess.run(command, cwd=root, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_the_kernels_fit_each_chip_and_use_its_vector_loads_and_tensor_cores(
    run_without_interpreter,
):
    run_without_interpreter("compile_kernels")


def test_after_start_up_no_step_compiles_a_kernel_or_waits_midway(run_without_interpreter):
    run_without_interpreter("find_cold_kernels")
