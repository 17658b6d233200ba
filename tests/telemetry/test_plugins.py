"""vLLM calls these in every process, whether or not it uses kvferry."""

import sys
from types import SimpleNamespace

from kvferry.engines import vllm_plugin, vllm_steps
from kvferry.telemetry.steps import StepStats


def test_a_release_that_they_do_not_fit_still_starts(folder, monkeypatch, caplog):
    monkeypatch.setenv("KVFERRY_STEP_STATS_DIR", str(folder))
    monkeypatch.setitem(sys.modules, "vllm_omni", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    vllm_plugin._adapt_vllm.cache_clear()
    vllm_plugin.register()
    vllm_steps.register()
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 6


def test_a_core_writes_its_steps_before_it_shuts_down(folder, monkeypatch):
    monkeypatch.setenv("KVFERRY_STEP_STATS_DIR", str(folder))
    core = SimpleNamespace(vllm_config=SimpleNamespace(model_config=SimpleNamespace(stage_id=7)))
    StepStats("stage7").add("core.step_ms", 1)
    shut_down = vllm_steps._flushing_first(lambda _: [*folder.glob("stage7_*.json")])
    assert shut_down(core)
