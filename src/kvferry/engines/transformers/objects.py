"""Looking inside the functions and plain objects that modules hold."""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from transformers import PreTrainedConfig

from kvferry.engines.transformers.support import refuse


def parts_of(value: Any) -> Iterable[tuple[object, Any]] | None:
    """What an object is made of, or None if that cannot be seen."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value if isinstance(value, list | tuple) else sorted(value, key=repr))
    if isinstance(value, PreTrainedConfig):
        return ()  # it is hashed apart
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return enumerate((value.dtype.str, value.shape, blake3(value.tobytes()).digest()))
    if callable(value) and (parts := _callable_parts(value)):
        return enumerate(parts)
    if isinstance(value, torch.ScriptObject):
        refuse("some of its weights are packed in a form that cannot be read")
    # An instance of a class written in C may hold more than its __dict__ shows.
    is_python = all(vars(kind).get("__new__") is None for kind in type(value).__mro__[:-1])
    if is_python and hasattr(value, "__dict__") and not getattr(value, "__slots__", None):
        return [("class", type(value)), *sorted(vars(value).items())]
    return None


def _callable_parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, type | types.BuiltinFunctionType):
        return (value.__name__,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if not isinstance(value, types.FunctionType):
        return ()
    if (value.__module__ or "").startswith(("torch.", "transformers.")) and not value.__closure__:
        return value.__module__, value.__qualname__
    code = value.__code__
    constants = [
        item.co_code if isinstance(item, types.CodeType) else item for item in code.co_consts
    ]
    captured = [cell.cell_contents for cell in value.__closure__ or ()]
    return code.co_code, code.co_names, constants, captured, value.__defaults__
