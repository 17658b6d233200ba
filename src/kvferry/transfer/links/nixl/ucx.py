"""The UCX options that kvferry enforces, whatever UCX_* variables the process has.

UCX's `tcp` transport listens on every network device, and admits any peer without the token.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvferry.native.interrupts import Mutex

UcxConfig = tuple[tuple[str, str], ...]  # option names without the UCX_ prefix, and their values

# When UCX emulates a read in software, the reader's death can abort the owner's process.
_NO_EMULATION = ("PROTO_EMULATION_ENABLE", "n")
# NIXL needs a transport that detects a peer's failure. By default, only tcp and RDMA do.
_SHARED_MEMORY_ERROR_HANDLING = ("MM_ERROR_HANDLING", "y")

LOOPBACK_CONFIG: UcxConfig = (("NET_DEVICES", "lo"), _NO_EMULATION)

_environment_lock = Mutex()


def build_config_without_tcp(*, has_rdma: bool) -> UcxConfig | None:
    """Return a config that opens no TCP listener, or None if UCX_TLS allows nothing else."""
    transports = _get_transports_except_tcp()
    if not transports:
        return None
    config = (("TLS", transports), _NO_EMULATION)
    return config if has_rdma else (*config, _SHARED_MEMORY_ERROR_HANDLING)


def _get_transports_except_tcp() -> str:
    """Return UCX_TLS without `tcp`. It is `all`, a list to allow, or `^` and a list to deny."""
    selection = os.environ.get("UCX_TLS", "").strip() or "all"
    if selection.startswith("^"):
        return f"{selection},tcp"
    entries = [entry.strip() for entry in selection.split(",")]
    if "all" in entries:
        return "^tcp"
    return ",".join(entry for entry in entries if entry and _get_transport_name(entry) != "tcp")


def _get_transport_name(entry: str) -> str:
    """Strip the backslash that disables aliases, and the `:aux` suffix."""
    return entry.removeprefix("\\").partition(":")[0]


@contextmanager
def enforce_config(config: UcxConfig) -> Iterator[str]:
    """Yield the `engine_config` with which a NIXL backend created in this block gets `config`.

    NIXL skips each option whose UCX_* variable is set, so those variables are overridden until
    the block ends. `os.environ` is unchanged, and later users of UCX see the original values.
    """
    with _environment_lock, ExitStack() as undo:
        options = []
        for name, value in config:
            variable = f"UCX_{name}"
            if variable in os.environ:
                undo.callback(os.putenv, variable, os.environ[variable])
                os.putenv(variable, value)
            else:
                options.append(f"{name}={value}")
        yield ",".join(options)
