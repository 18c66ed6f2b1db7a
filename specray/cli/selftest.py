import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from specray.cli.flags import SOURCE_FLAGS, drop_unset, with_flags
from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.printable import printable
from specray.protocol.checks import Check
from specray.selftest import report
from specray.selftest.findings import Checked, Finding, Place, Skipped
from specray.validation import parse

if TYPE_CHECKING:
    from specray.selftest.subjects import Subject

_MODEL_FLAGS = (
    "speculative_model",
    *SOURCE_FLAGS,
    "dtype",
    "quantization",
    "activation_dtype",
    "kv_cache_dtype",
)
_SWITCHES = "batch_invariant", "enforce_eager"
_NUM_CPU_RANKS = 2


@with_flags(EngineConfig, "device", *_SWITCHES, *_MODEL_FLAGS)
def selftest(
    model: Annotated[
        str | None,
        typer.Argument(help="A hub name or a folder. Default: small random models of every kind."),
    ] = None,
    output: Annotated[Path, typer.Option(help="The JSON report.")] = Path("selftest.json"),
    **flags: str | None,
) -> None:
    """Check kernels, graphs, ranks and speculation on each device, and time steps."""
    given = drop_unset({"model": model, **flags})
    config = parse(EngineConfig, given, ConfigError)
    if not model and (unused := [name for name in _MODEL_FLAGS if name in given]):
        raise ConfigError(f"--{unused[0].replace('_', '-')} needs a MODEL")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"--output: cannot write {output}")
    subjects, devices = _prepare(config, is_built_in=not model)
    findings = _collect(subjects, len(devices))

    console = Console(highlight=False, markup=False, emoji=False)
    typer.echo(f"Devices: {', '.join(devices)}")
    for table in (report.make_check_table(findings), report.make_timing_table(findings)):
        if table.row_count:
            console.print("", table)
    typer.echo("\n".join(["", *report.list_notes(findings)]))
    report.write_json(findings, devices, output)
    num_failed = len(report.find_failures(findings))
    typer.echo(f"{f'{num_failed} failed' if num_failed else 'All passed'}. Wrote {output}")
    raise typer.Exit(1 if num_failed else 0)


def _prepare(config: EngineConfig, is_built_in: bool) -> tuple[list["Subject"], list[str]]:
    """The models, downloaded once for all processes, and the name of each device."""
    import torch

    from specray.models import hub
    from specray.resolve import choose_device, resolve
    from specray.selftest.subjects import built_in_subjects, served_subjects

    device = choose_device(config, torch.cuda.is_available())
    devices = [f"CPU ({torch.backends.cpu.get_cpu_capability()})"]
    if device == "cuda":
        devices = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if is_built_in:
        return built_in_subjects(device, **config.model_dump(include=set(_SWITCHES))), devices
    subjects = served_subjects(resolve(config, device == "cuda")[0])
    for settings in (subject.settings for subject in subjects):
        for source in filter(None, (settings.model, settings.head)):
            hub.fetch_weights(source, quiet=False)
    return subjects, devices


def _collect(subjects: list["Subject"], num_devices: int) -> list[Finding]:
    from specray.selftest import processes
    from specray.selftest.examination import examine

    findings: list[Finding] = []
    work, device = partial(examine, subjects), subjects[0].settings.device
    num_processes = num_devices if device == "cuda" else _NUM_CPU_RANKS
    try:
        for finding in processes.run_on_devices(work, device, num_processes):
            if all(finding.place != each.place for each in findings):
                typer.echo(printable("Checking {} on {}".format(*finding.place)), err=True)
            findings.append(finding)
    except processes.ProcessFailedError as error:
        typer.echo(str(error), err=True)
        cause = str(error).splitlines()[-1]
        findings.append(Checked(Place("the self-test", device), Check("start", "process", cause)))
    if all(isinstance(each, Skipped) for each in findings):
        raise ConfigError("; ".join(report.list_notes(findings)))
    return findings
