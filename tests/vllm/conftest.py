"""These tests need vLLM, so they run in .venv-vllm. scripts/test sets that up."""

import os
from pathlib import Path

import pytest

from benchmarks.vllm_servers import ENVIRONMENT

os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "WARNING"}
os.environ["OMP_NUM_THREADS"] = "1"  # several engines share the cores, and idle threads spin
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # even an eager engine spends 30 s on a few helpers


@pytest.fixture(scope="session", autouse=True)
def _own_digest_notes(tmp_path_factory):
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(caches / "huggingface"))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(caches / "vllm"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
