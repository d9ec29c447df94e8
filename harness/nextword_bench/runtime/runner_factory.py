"""Chooses between the fused step and the torch step for `fast`, and records why."""

import torch

from nextword_bench.runtime.network import Network
from nextword_bench.runtime.self_check import describe_step_failure
from nextword_bench.runtime.static_model import Runner
from nextword_bench.runtime.torch_runner import TorchRunner
lazy from nextword_bench.runtime.fused_runner import FusedRunner  # torch installs Triton only on Linux

MAX_FUSED_ROWS = 8


class RunnerFactory:
    """Creates the `Runner` for each shape. Once the fused step has failed, it creates torch runners."""

    def __init__(self, network: Network, has_kernels: bool) -> None:
        """Create a factory. `has_kernels` is whether Triton can run on the device that holds `network`."""
        self._network = network
        device_type = network.token_embedding.device.type
        self._failure = "" if has_kernels else f"no kernels for this model and dtype on {device_type}"

    def get_note(self) -> str:
        """Return why the torch step runs in place of the fused one, if it does so for every new shape."""
        return self._failure and f"ran the torch step: {self._failure}"

    def __call__(self, row_count: int, capacity: int) -> Runner:
        """Return a fused runner if it builds and passes its check at this shape, and else a torch runner."""
        if row_count <= MAX_FUSED_ROWS and not self._failure:
            try:
                runner = FusedRunner(self._network, row_count, capacity)
                runner.check_against_torch()
                return runner
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton, its compilers and the driver each raise their own types
                self._failure = f"the fused step failed: {describe_step_failure(error)}"
        return TorchRunner(self._network, row_count, capacity)
