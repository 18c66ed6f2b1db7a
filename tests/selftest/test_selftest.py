import json
import os

import pytest
from typer.testing import CliRunner

from specray.cli import app
from specray.errors import ConfigError
from specray.models.collectives import Collectives
from specray.models.parallel import Group
from specray.selftest import processes, subjects
from specray.selftest.examination import examine
from specray.selftest.findings import Checked
from specray.worker.checks.kernels import OPS
from specray.worker.runner import Runner
from tests.support.planted import negate_last_row, plant_graph, plant_kernel
from tests.support.ranks import on_ranks


@pytest.fixture
def selftest(tmp_path):
    """Returns the exit code, what it printed, and the report."""

    def run(*arguments):
        path = tmp_path / "report.json"
        command = ["selftest", *map(str, arguments), "--output", str(path)]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        return result.exit_code, result.output, json.loads(path.read_text())

    return run


@pytest.fixture
def in_threads(monkeypatch):
    """So that the ranks see the planted faults. Bandwidth is measured on a small buffer."""

    def run(work, device, size):
        sent = []
        on_ranks(size, lambda group: work(group, sent.append))
        return sent

    monkeypatch.setattr(processes, "run_on_devices", run)
    monkeypatch.setattr("specray.selftest.examination._READ_BYTES", {"cpu": 1 << 20})


def failures(report):
    return {(x["devices"], x["kind"], x["name"]) for x in report["checks"] if x["problem"]}


def test_a_sound_model_passes_in_processes_of_its_own(selftest, tiny):
    code, printed, report = selftest(tiny)
    assert (code, report["passed"], report["version"]) == (0, True, 1)
    assert "All passed" in printed
    kinds = {(check["devices"], check["kind"]) for check in report["checks"]}
    everywhere = {
        (x, kind) for x in ("cpu", "2 ranks") for kind in ("kernel", "graph", "speculation")
    }
    assert kinds == everywhere | {("2 ranks", "collective"), ("2 ranks", "ranks")}
    assert [timing["devices"] for timing in report["timings"]] == ["cpu", "2 ranks"]
    assert all(timing["plain_s"] > 0 < timing["floor_s"] for timing in report["timings"])


def test_the_built_in_models_pass_and_use_every_kernel():
    found = []
    examine([x for x in subjects.built_in_subjects("cpu") if not x.is_timed], Group(), found.append)
    assert all(isinstance(each, Checked) and not each.check.problem for each in found)
    assert {each.check.name for each in found if each.check.kind == "kernel"} == set(OPS)


@pytest.mark.usefixtures("in_threads")
class TestPlantedFaults:
    def test_kernel(self, selftest, tiny, monkeypatch):
        plant_kernel(monkeypatch, "attention", negate_last_row)
        code, printed, report = selftest(tiny)
        assert (code, report["passed"]) == (1, False)
        assert failures(report) == {(x, "kernel", "attention") for x in ("cpu", "2 ranks")}
        assert "on cpu: kernel attention: is off by 100.0%" in printed

    def test_graph(self, selftest, tiny, monkeypatch):
        plant_graph(monkeypatch)
        code, _, report = selftest(tiny)
        assert code == 1
        assert {each[:2] for each in failures(report)} == {("cpu", "graph"), ("2 ranks", "graph")}

    def test_collective(self, selftest, tiny, monkeypatch):
        gather = Collectives._gather_into

        def gather_wrongly(collectives, x, *parts):
            gather(collectives, x, *parts)
            parts[0].zero_()

        monkeypatch.setattr(Collectives, "_gather_into", gather_wrongly)
        code, _, report = selftest(tiny)
        assert code == 1
        assert {each[:2] for each in failures(report)} == {("2 ranks", "collective")}

    def test_ranks_that_each_pass_their_own_checks(self, selftest, tiny, monkeypatch):
        load = subjects.load_runner

        def load_wrongly(settings, group, num_threads):
            runner = load(settings, group, num_threads)
            if group.size > 1:
                runner.model.layers.reverse()
            return runner

        monkeypatch.setattr(subjects, "load_runner", load_wrongly)
        code, _, report = selftest(tiny)
        assert (code, failures(report)) == (1, {("2 ranks", "ranks", "decoding")})

    def test_verification_that_keeps_the_wrong_cache_entries(self, selftest, tiny, monkeypatch):
        monkeypatch.setattr("specray.worker.caches.Caches.move_slots", lambda *_: None)
        code, _, report = selftest(tiny)
        assert code == 1
        assert failures(report) == {(x, "speculation", "decoding") for x in ("cpu", "2 ranks")}

    def test_a_model_that_cannot_start(self, selftest, tiny, monkeypatch):
        monkeypatch.setattr(Runner, "measure", lambda _: 1 / 0)
        code, printed, report = selftest(tiny)
        assert (code, failures(report)) == (1, {("cpu", "start", "model")})
        assert "raised ZeroDivisionError" in printed
        assert "Skipped" in printed


def _die(group, send):
    send("last words")
    os._exit(3)


def test_a_process_that_dies_is_reported_after_what_it_sent():
    results = processes.run_on_devices(_die, "cpu", 1)
    assert next(results) == "last words"
    with pytest.raises(processes.ProcessFailedError, match="exit code 3"):
        next(results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quantization", "int4"], "--quantization needs a MODEL"),
        (["--output", "/no/such/folder/report.json"], "--output: cannot write"),
        (["--device", "cuda"], "there is no GPU"),
    ],
)
def test_bad_flags_are_refused_before_any_work(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, ["selftest", *arguments], catch_exceptions=False)
