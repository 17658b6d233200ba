"""A vLLM plugin that times every engine core, if KVFERRY_STEP_STATS_DIR is set.

Each of vLLM's processes loads it, so it stays outside the package that imports the connector.
"""

import functools
from typing import Any

from kvferry.engines.vllm_plugin import warn_on_error
from kvferry.telemetry.steps import StepStats

_CANNOT_TIME = "The steps of this vLLM cannot be timed"


def register() -> None:
    if not StepStats().enabled:
        return
    with warn_on_error(_CANNOT_TIME):
        from vllm.v1.engine.core import EngineCore

        if not isinstance(vars(EngineCore).get("step_fn"), _TimedOnceSet):
            EngineCore.step_fn = _TimedOnceSet()
            EngineCore.shutdown = _flushing_first(EngineCore.shutdown)


class _TimedOnceSet:
    """A spawned core loads plugins inside its constructor, when it is too late to wrap that."""

    def __set__(self, core: Any, step: Any) -> None:
        vars(core)["step_fn"] = step
        with warn_on_error(_CANNOT_TIME):
            _stats_of(core).instrument_engine_core(core)


def _stats_of(core: Any) -> StepStats:
    model = getattr(getattr(core, "vllm_config", None), "model_config", None)
    stage = getattr(model, "stage_id", None)  # vLLM-Omni has a core for each stage
    return StepStats("engine_core" if stage is None else f"stage{stage}")


def _flushing_first(shutdown: Any) -> Any:
    """vLLM kills a core that is slow to shut down, and then no exit handler runs."""

    @functools.wraps(shutdown)
    def flush_and_shut_down(core: Any, *args: Any, **kwargs: Any) -> Any:
        _stats_of(core).flush()
        StepStats("kvferry").flush()
        return shutdown(core, *args, **kwargs)

    return flush_and_shut_down
