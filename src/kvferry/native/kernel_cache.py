"""Numba's on-disk cache, changed so that a failure costs a compilation and never an import."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from blake3 import blake3
from numba.core import caching, serialize

newly_cached: list[str] = []  # the kernels that this process compiled and saved


@functools.cache
def _log_compilation(detail: str) -> None:
    logging.getLogger(__name__).warning("kvferry compiles its kernels, for 10 to 20 s. %s", detail)


class _ChecksummedSerializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Numba writes without fsync or a checksum, and would run damaged machine code."""

    def reduce(self, compile_result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(compile_result))
        return blake3(payload).digest(), payload

    def rebuild(self, target_context: Any, stored: tuple[bytes, bytes]) -> Any:
        digest, payload = stored
        if blake3(payload).digest() != digest:
            raise ValueError("The cached kernel does not match its checksum.")
        return super().rebuild(target_context, serialize.loads(payload))


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _ChecksummedSerializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._kernel_name = function.__name__

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached kernel, or None if it is absent, damaged or unreadable."""
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # noqa: BLE001 - unpickling damaged bytes can raise any type
            with suppress(OSError):
                self.flush()  # a save reads the index first, so a damaged one has to be replaced
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception as error:  # noqa: BLE001 - as above, if the index could not be replaced
            cause = error.strerror if isinstance(error, OSError) else "a file is damaged"
            _log_compilation(
                f"It cannot cache them: {cause}. Fix that, or set NUMBA_CACHE_DIR to a writable "
                "directory with free space."
            )
        else:
            _log_compilation("Later starts will find them cached.")
            newly_cached.append(self._kernel_name)


def open_kernel_cache(function: Callable[..., Any]) -> Any:
    """Return the cache for `function`, or one that stores nothing if no directory is usable."""
    try:
        return _KernelCache(function)
    except (RuntimeError, OSError):  # as in a read-only container
        _log_compilation("To cache them, set NUMBA_CACHE_DIR to a writable directory.")
        return caching.NullCache()
