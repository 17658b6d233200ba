"""The limits on saving and loading that a request carries in its `kv_transfer_params`."""

import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

UNLIMITED = sys.maxsize

_TokenCount = Annotated[int, msgspec.Meta(ge=0)]
# For each parameter: its type, that type in words, and the value that replaces an invalid one.
_PARAMETERS: dict[str, tuple[Any, str, int | bool]] = {
    "max_offload_tokens": (_TokenCount, "a non-negative integer", 0),
    "max_load_tokens": (_TokenCount, "a non-negative integer", 0),
    "lmcache.skip_save": (bool, "true or false", True),
}


class RequestLimits(NamedTuple):
    """How much of one request may pass through the store. A hand-off is not limited."""

    max_save_tokens: int = UNLIMITED  # counted from the start of the prompt
    max_load_tokens: int = UNLIMITED  # counted from the end of vLLM's own hit


def select_limit_parameters(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `params` that are limits."""
    return {name: params[name] for name in _PARAMETERS if params.get(name) is not None}


def parse_request_limits(params: Mapping[str, Any], warn: Callable[[str], None]) -> RequestLimits:
    """Return the limits in `params`.

    A connector cannot reject a request. So an invalid value is passed to `warn` by name, and
    counts as the strictest one: a request that meant to opt out is never saved.
    """
    values = {}
    for name, value in select_limit_parameters(params).items():
        value_type, description, strictest_value = _PARAMETERS[name]
        try:
            values[name] = msgspec.convert(value, value_type, strict=False)
        except msgspec.ValidationError:
            warn(
                f"kv_transfer_params[{name!r}] must be {description}, and is taken as "
                f"{strictest_value} for a request that gave another {type(value).__name__}."
            )
            values[name] = strictest_value
    max_save_tokens = values.get("max_offload_tokens", UNLIMITED)
    if values.get("lmcache.skip_save"):
        max_save_tokens = 0
    return RequestLimits(max_save_tokens, values.get("max_load_tokens", UNLIMITED))
