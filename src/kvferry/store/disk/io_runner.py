"""The writer thread's blocking calls, with retries and stall detection."""

import math
import time
from collections.abc import Callable
from functools import partial

from kvferry.store.disk.folder import WritebackError
from kvferry.store.retry import call_with_retries, is_transient_error


class IoRunner:
    """Only the writer thread uses `call`.

    Once a call has failed every retry, calls get one attempt each for `timeout_s`, so that the
    retry delays of a failing disk do not hold up puts.
    """

    def __init__(self, timeout_s: float) -> None:
        self.busy_since_s = math.inf  # when the call in progress began
        self._timeout_s = timeout_s
        self._no_retries_until_s = -math.inf

    def call[**P, T](self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the result of the idempotent `operation`, or raise its last error."""
        self.busy_since_s = time.monotonic()
        try:
            return call_with_retries(partial(operation, *args, **kwargs), self._is_retryable)
        except Exception as error:
            if self._is_retryable(error):
                self._no_retries_until_s = time.monotonic() + self._timeout_s
            raise
        finally:
            self.busy_since_s = math.inf

    def _is_retryable(self, error: Exception) -> bool:
        if isinstance(error, WritebackError) or time.monotonic() < self._no_retries_until_s:
            return False
        return is_transient_error(error)
