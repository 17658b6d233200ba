"""Putting a CPU engine's KV cache in memory that other engines on this host can map."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvferry.errors import LimitError
from kvferry.memory.arena import allocate


class SharedAllocation(TorchFunctionMode):
    """vLLM makes the whole cache with one call of `torch.zeros`, inside this context."""

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self._nbytes = nbytes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and args == (self._nbytes,) and kwargs.get("dtype") is torch.int8:
            with contextlib.suppress(LimitError):  # private memory works too, over a slower link
                return allocate(self._nbytes, torch.int8)
        return func(*args, **kwargs)
