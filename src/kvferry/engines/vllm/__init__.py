"""The connector for vLLM: hand-off, offload and sharing. docs/vllm.md is its manual."""

from kvferry.engines.vllm.connector import KVFerryConnector

__all__ = ["KVFerryConnector"]
