"""The GPU that tests run on: the machine's own if it has one, and otherwise a simulated one."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


class RealGpu:
    is_simulated = False

    def zeros(self, shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype, device="cuda")

    def write(self, tensor, values):
        if isinstance(values, int):
            tensor.fill_(values)  # unlike a copy from the host, it does not wait for the stream
        else:
            tensor.copy_(torch.as_tensor(values))

    def read(self, tensor):
        return tensor.cpu()

    def keep_busy(self, seconds):
        torch.cuda._sleep(int(seconds * 2e9))


def any_gpu():
    return RealGpu() if torch.cuda.is_available() else only_simulated()


def only_simulated():
    if torch.cuda.is_available():
        pytest.skip("one process cannot have both a real GPU and a simulated one")
    from tests.support.simulated_gpu import simulated_gpu

    return simulated_gpu()
