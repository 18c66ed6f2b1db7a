import numpy as np
import torch

from specray.worker.staging import Staging


def test_values_reach_a_device_through_the_staging_buffer_as_they_were_when_given():
    staging, buffer = Staging(torch.device("cpu")), torch.zeros(6, dtype=torch.int32)
    staging._is_host = False
    values = np.array([7, 8, 9], np.int32)
    uploaded = staging.upload(values)
    staging.write(buffer[:3], values)
    staging.scatter(buffer, np.array([5, 0, 3]), values)
    values[:] = 0
    assert (uploaded.tolist(), buffer.tolist()) == ([7, 8, 9], [8, 8, 9, 9, 0, 7])
