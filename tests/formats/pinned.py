"""Reads and records the pinned values in `data`. README.md describes them."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from blake3 import blake3

from kvferry.store.client import Store

DATA_DIRECTORY = Path(__file__).parent / "data"
IS_RECORDING = os.environ.get("RECORD_FORMATS") == "1"


def load_pinned(file_stem, name, current_value):
    """Return the pinned JSON value `name`. While recording, a missing one is `current_value`."""
    path = DATA_DIRECTORY / f"{file_stem}.json"
    values = json.loads(path.read_text()) if path.exists() else {}
    if IS_RECORDING and name not in values:
        values[name] = current_value
        path.write_text(json.dumps(values, indent=1, sort_keys=True) + "\n")
    assert name in values, f"{path.name} has no {name!r}. See tests/formats/README.md."
    return values[name]


def load_pinned_bytes(file_stem, name, current_bytes):
    return bytes.fromhex(load_pinned(file_stem, name, current_bytes.hex()))


@contextmanager
def expect_pinned_entries(file_stem, name, store):
    """Assert that the body fills the empty `store` with exactly the pinned keys and values."""
    with _capture_put_keys() as put_keys:
        yield
    expected = load_pinned(file_stem, name, _read_value_digests(store, put_keys))
    assert expected
    assert _read_value_digests(store, list(map(bytes.fromhex, expected))) == expected
    assert store.status()["tiers"]["memory"]["entries"] == len(expected)


def set_package_version(monkeypatch, package, version):
    """Make kvferry see `version`. transformers replaces its module object, so there may be two."""
    importers = [module for name, module in sys.modules.items() if name.startswith("kvferry.")]
    for module in {sys.modules[package], *(vars(importer).get(package) for importer in importers)}:
        if module is not None and module.__name__ == package:
            monkeypatch.setattr(module, "__version__", version)


def _read_value_digests(store, keys):
    values = store.get(keys) if keys else []
    return {
        key.hex(): None if value is None else blake3(value).hexdigest(8)
        for key, value in zip(keys, values, strict=True)
    }


@contextmanager
def _capture_put_keys():
    """Yield a list that, while recording, collects the keys that this process puts."""
    put_keys = []
    if not IS_RECORDING:
        yield put_keys
        return
    put_packed = Store.put_packed

    def capture_and_put(store, keys, *args, **kwargs):
        offset = 0
        for length in keys.lengths:
            put_keys.append(keys.data[offset : offset + length])
            offset += length
        return put_packed(store, keys, *args, **kwargs)

    with patch.object(Store, "put_packed", capture_and_put):
        yield put_keys
