"""These tests need LMCache, which scripts/test puts on the path."""

import os

from tests.vllm.real.conftest import _lasting_folder_for_forks  # noqa: F401

os.environ |= {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING"}
