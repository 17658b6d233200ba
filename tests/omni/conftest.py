"""These tests need vLLM-Omni, which scripts/setup vllm installs beside .venv-vllm."""

import os

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "WARNING"}
