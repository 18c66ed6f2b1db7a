"""Inspects published configs, and builds each accepted model on the meta device at its real size.

python -m benchmarks.published_configs --targets FOLDER

FOLDER has a folder for each model, with its config.json. A quantized model is built with floats of
the same shapes.
"""

import argparse
import sys
from pathlib import Path

import torch

from specray.config import ServeConfig
from specray.errors import ConfigError
from specray.inspection.gather import gather
from specray.models.config import read_spec
from specray.models.head_config import find_mtp
from specray.printable import printable
from specray.synthetic.models import make_runner
from specray_kernels import ReferenceOps


def check(folder: Path) -> tuple[str, str]:
    """The outcome, and the model's facts or the cause."""
    try:
        facts = gather(ServeConfig(model=str(folder)))
    except ConfigError as error:
        return "refused", str(error)
    spec = read_spec(facts.model, folder)
    try:
        if spec.is_native:  # reading any other spec has built transformers' module, and run it
            ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
            make_runner(spec, ops, head=find_mtp(spec))
    except Exception as error:  # the other models are still worth trying
        return "failed", repr(error)
    figures = [
        facts.family + ("" if facts.native else " through transformers"),
        f"{facts.weights.format} {facts.weights.bytes / 1e9:.0f} GB",
        f"{facts.cache.bytes_per_token / 1e3:.0f} kB a token",
        "GPUs " + "/".join(str(count or "-") for count in facts.gpus.needed.values()),
    ]
    return "built", ", ".join(figures + ["MTP"] * bool(facts.own_drafter))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=Path, required=True)
    parser.add_argument("--only", default="*", help="a pattern for the models' folders")
    options = parser.parse_args()
    paths = sorted(options.targets.glob(f"{options.only}/config.json"))
    if not paths:
        parser.error(f"no folder in {options.targets} matches and has a config.json")
    counts = dict.fromkeys(["built", "refused", "failed"], 0)
    for path in paths:
        outcome, detail = check(path.parent)
        counts[outcome] += 1
        print(f"{path.parent.name:36} {outcome:8} {printable(detail)}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
