import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.engine_run import find_idle_share


def test_every_section_runs_without_ray_pydantic_or_transformers():
    program = (
        "import runpy, sys; sys.modules.update(ray=None, pydantic=None, transformers=None);"
        "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "--smoke"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    sections = dict(each.split("\n", 1) for each in printed.split("\n# ")[1:])
    assert sections["steps"].count(", speed-up") == 4
    assert "tokens/s" in sections["prompts"]
    assert {"fp8", "int4", "batch-invariant"} <= set(re.findall(r"\n(\S+)", sections["variants"]))
    assert sections["ranks"].count("2 ranks") == 2
    tokens_per_step = dict(
        re.findall(r"3 requests, (\S+) *:.* ([\d.]+) a step", sections["engine"])
    )
    assert float(tokens_per_step["plain"]) == 1
    assert float(tokens_per_step["k=3"]) > 1.5


def test_kernels_that_overlap_count_once_against_idle_time():
    assert find_idle_share([(7, 10), (0, 4), (1, 2), (3, 5)]) == pytest.approx(0.2)
