"""`specray selftest` without its command, which needs pydantic."""

from functools import partial

import pytest
import torch

from specray.selftest.examination import examine
from specray.selftest.findings import Checked
from specray.selftest.processes import run_on_devices
from specray.selftest.subjects import built_in_subjects


@pytest.mark.gpu
@pytest.mark.parametrize("subject", built_in_subjects("cuda"), ids=lambda subject: subject.name)
def test_a_built_in_model_passes(subject):
    findings = run_on_devices(partial(examine, [subject]), "cuda", torch.cuda.device_count())
    checks = [each.check for each in findings if isinstance(each, Checked)]
    assert [check for check in checks if check.problem] == []
    assert {check.kind for check in checks} >= {"kernel", "graph", "speculation"}
