import contextlib
import hashlib
import importlib.metadata
import os
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

# Numba's cache misses edits to helpers in other files, so each state of the kernels gets its own.
_sources = [path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py"))]
_kernel_import = re.compile(rb"kvferry\.native(?!\.interrupts|\.tasks)|numba")
_kernels = b"".join(filter(_kernel_import.search, _sources))
_kernels += importlib.metadata.version("numba").encode()
os.environ["NUMBA_CACHE_DIR"] = str(
    ROOT / ".cache/numba" / hashlib.sha256(_kernels).hexdigest()[:16]
)
os.environ["PYTHONPYCACHEPREFIX"] = str(ROOT / ".cache/python")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # child processes import torch much faster
for _name in [name for name in os.environ if name.startswith("KVFERRY_")]:
    del os.environ[_name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path_factory):
    """A temporary folder with a short path. As TMPDIR, it hides the user's own store."""
    tmp_path_factory.getbasetemp()  # or pytest would make its own inside this one
    with tempfile.TemporaryDirectory(prefix="kvf") as path:
        monkeypatch.setenv("TMPDIR", path)
        monkeypatch.setattr(tempfile, "tempdir", path)
        yield Path(path)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from benchmarks.s3 import S3

    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"))) as running:
        yield running


@pytest.fixture
def bucket(s3, monkeypatch, caplog):
    """An empty prefix in a real S3 server, which stores find by the AWS_* variables."""
    from tests.support.bucket import Prefix

    yield Prefix(s3, monkeypatch)
    assert "unexpectedly" not in "".join(each.message for each in caplog.get_records("call"))


@pytest.fixture
def address(folder):
    return f"unix://{folder}/test.sock"
