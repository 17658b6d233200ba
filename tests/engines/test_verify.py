import json

import pytest
import torch
from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.errors import KVFerryError
from kvferry.kv import Replay
from tests.support.models import WINDOW, tiny_hybrid, tiny_model


def verify(model, folder, *flags):
    model.save_pretrained(folder)
    return CliRunner().invoke(app, ["verify", str(folder), *flags])


@pytest.mark.parametrize(("dtype", "every_layer"), [("float32", 1024), ("BFloat16", 512)])
def test_a_sound_model_passes_around_its_block_and_window_edges(folder, dtype, every_layer):
    result = verify(tiny_hybrid("gemma2"), folder, "--json", "--dtype", dtype)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (0, True), report["verdict"]
    assert {15, 16, 17, WINDOW, 2 * WINDOW + 1} < {
        each["shared_tokens"] for each in report["checks"]
    }
    assert any(each["replayed_tokens"] for each in report["checks"])
    assert report["control_difference"] > report["tolerance"]
    assert every_layer / 2 < report["bytes_per_token"] < every_layer


def test_a_recurrent_model_passes(folder):
    result = verify(tiny_hybrid("granitemoehybrid"), folder, "--length", "40", "--length", "1")
    assert (result.exit_code, "PASSED" in result.stdout) == (0, True)


def test_a_replay_that_is_too_short_fails(folder, monkeypatch):
    monkeypatch.setattr(Replay, "bounded_start", lambda _, stop: max(0, stop - WINDOW))
    result = verify(tiny_hybrid("mistral"), folder)
    assert (result.exit_code, "FAILED: after" in result.stdout) == (1, True)


def test_a_model_that_ignores_its_cache_proves_nothing(folder):
    model = tiny_model()
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    result = verify(model, folder, "--length", "40")
    assert (result.exit_code, "proves nothing" in result.stdout) == (1, True)


def test_mistakes_name_the_fix(folder):
    error = CliRunner().invoke(app, ["verify", str(folder)]).exception
    assert isinstance(error, KVFerryError)
    assert "Name a causal language model" in str(error)
    tiny_model().save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load" in str(CliRunner().invoke(app, ["verify", str(folder)]).exception)
    assert "from 1 to 496" in str(verify(tiny_model(), folder, "--length", "600").exception)
