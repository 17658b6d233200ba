"""NixlConnector with two settings that vLLM does not expose.

NIXL's progress thread never sleeps, which starves the model where cores are few, and UCX moves
bytes faster when it need not detect a peer's failure.
"""

from functools import partial

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector, base_worker

__all__ = ["NixlConnector"]


class Agent(base_worker.NixlWrapper):
    def create_backend(self, backend, parameters):
        super().create_backend(backend, parameters | {"ucx_error_handling_mode": "none"})


base_worker.NixlWrapper = Agent
base_worker.nixl_agent_config = partial(base_worker.nixl_agent_config, enable_prog_thread=False)
