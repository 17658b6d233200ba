"""The entry point times a real engine core, with or without the connector."""

import pytest

from kvferry.telemetry.step_report import merge_dir
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.engines import Engine

COUNTERS = {"core.step_ms", "sched.schedule_ms", "sched.update_from_output_ms"}


@pytest.mark.parametrize("store", [None, ""], ids=["no connector", "connector"])
def test_setting_the_variable_is_enough(checkpoints, folder, store):
    out = folder / "steps"
    out.mkdir()
    with Engine(checkpoints("llama"), store, environment={"KVFERRY_STEP_STATS_DIR": str(out)}) as e:
        assert len(e.generate(prompt_of(100), 8).tokens) == 8

        def counters():
            return merge_dir(out)["roles"].get("engine_core", {})

        eventually(lambda: sum(each["count"] >= 8 for each in counters().values()) == 3)
    found = counters()
    assert set(found) == COUNTERS
    assert found["core.step_ms"]["sum_ms"] > found["sched.schedule_ms"]["sum_ms"] > 0
