"""The wheel, in a clean environment outside the checkout, with no compiler and no torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PROGRAM = """
import importlib.util, numpy, kvferry
assert not importlib.util.find_spec("torch")
assert "site-packages" in kvferry.__file__
with kvferry.connect() as store, kvferry.Agent() as one, kvferry.Agent() as other:
    store.put(["k"], [b"v"])
    pages = numpy.zeros(2)
    offer = one.offer(one.register(numpy.array([1.0, 2.0])), [1])
    other.pull(offer.ticket, other.register(pages), [0]).wait()
    print(store.get(["k"]), pages)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_installs_from_a_git_url_and_runs(folder):
    def run(*command, cwd=folder, **options):
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)

    clone, programs = folder / "clone", folder / "venv/bin"
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        run("git", *arguments, cwd=clone, check=True)
    run(sys.executable, "-m", "venv", "venv", check=True)
    run(programs / "pip", "install", "--only-binary=:all:", f"git+file://{clone}", check=True)
    shutil.rmtree(clone)

    (record,) = folder.glob("venv/lib/*/site-packages/kvferry-*.dist-info/WHEEL")
    assert "Tag: py3-none-any" in record.read_text()
    bare = {"PATH": str(programs), "TMPDIR": os.environ["TMPDIR"]}
    assert run("python", "-c", PROGRAM, env=bare).stdout == "[b'v'] [2. 0.]\n"
    assert list(folder.glob("venv/lib/*/site-packages/kvferry/**/*.nbi")), "kernels were not cached"
    assert 'pip install ".[transformers]"' in run("kvferry", "demo", env=bare).stderr
    assert "[nixl]" in run("kvferry", "bench", "nixl", "--total", "8MiB", env=bare).stderr
