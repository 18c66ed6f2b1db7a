"""Faults to plant in the C kernels and their replays, which a worker's checks must find."""

from specray_kernels.cpu import CpuOps


def plant_kernel(monkeypatch, op, fault):
    """`fault(result, *arguments)` follows each call of the op."""
    kernel = getattr(CpuOps, op)

    def run(ops, *arguments):
        result = kernel(ops, *arguments)
        fault(result, *arguments)
        return result

    monkeypatch.setattr(CpuOps, op, run)


def negate_last_row(result, *_):
    result[-1] *= -1


def plant_graph(monkeypatch):
    """Replays return the logits of the recorded pass, as if its inputs had been frozen."""

    def record(ops, run):
        logits = run()
        return logits, logits.clone().clone

    monkeypatch.setattr(CpuOps, "record", record)
