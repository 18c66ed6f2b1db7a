"""Steps of one request on each kind of model, against the memory's floor.

    python -m benchmarks.families

The weights are random and in bfloat16, about 1B for each kind, and a Llama is there to compare
with. It uses a GPU if there is one, and otherwise two threads. The floor is the time to read the
weights that a token needs, at the best rate that a sum or one large product reaches in that round.
"""

import argparse
from statistics import median

import torch

from benchmarks.steps import MAX_LEN, load
from specray.models.specs.mlps import MoeSpec
from specray.protocol.jobs import Sampling
from specray.selftest.timing import count_step_bytes, measure_bandwidth, seconds, time_steps
from specray.synthetic.models import LLAMA_1B
from specray.synthetic.shapes import ABOUT_1B
from specray.worker.checks.requests import Requests
from specray_kernels import Matrix, Ops, select_ops

REPEATS = 8
WIDTH = 4096


def measure_best_bandwidth(ops: Ops, matrix: Matrix) -> float:
    x = torch.randn(1, WIDTH, dtype=ops.activation_dtype, device=ops.device)
    by_product = matrix.data.nbytes / seconds(lambda: ops.linear(x, matrix)[0, 0].item(), REPEATS)
    return max(by_product, measure_bandwidth(ops.device, matrix.data.nbytes, REPEATS))


def describe(values: tuple[float, ...]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ops = select_ops(device, torch.bfloat16, 2)
    num_rows = (1 << (31 if device.type == "cuda" else 29)) // WIDTH
    matrix = ops.pack(torch.randn(WIDTH, dtype=torch.bfloat16, device=device).repeat(num_rows, 1))
    for spec in [LLAMA_1B, *ABOUT_1B]:
        requests, results = Requests(load(spec, device.type), 1, MAX_LEN), []
        # A dense model accepts the whole draft, which a recurrent state must then replay.
        # Experts get unequal tokens, since equal ones would share their experts.
        sampling = Sampling(logit_bias=((1, 100.0),))
        draft_ids = [1, 2, 3, 4] if isinstance(spec.layers[0].mlp, MoeSpec) else [1] * 4
        for _ in range(rounds):
            floor = count_step_bytes(requests.runner.settings) / measure_best_bandwidth(ops, matrix)
            plain, verify = time_steps(requests, 1, sampling, draft_ids, REPEATS)
            results.append((plain * 1e3, floor / plain, verify / plain))
        del requests
        plain_ms, shares, verifies = map(describe, zip(*results, strict=True))
        print(
            f"{spec.name:17} {spec.num_parameters / 1e9:.2f}B: plain {plain_ms} ms, "
            f"{shares} of the floor's speed; five tokens {verifies} plain steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
