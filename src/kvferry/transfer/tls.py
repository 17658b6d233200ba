"""TLS 1.3 on a connection whose two sides have proved the token, which gives them its key."""

import ctypes
import errno
import functools
import os
import select
import signal
import socket
import weakref
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from kvferry.kv.spans import ADDRESS, END, Spans, span_at, start_of
from kvferry.memory.parallel import Control, fail, is_stopped, job_at, run_lanes
from kvferry.native.intrinsics import pointer
from kvferry.native.jit import helper, macro, thread_main
from kvferry.native.libc import memcpy, poll
from kvferry.native.openssl import (
    RECORD_BYTES,
    WANT_READ,
    WANT_WRITE,
    ClientKey,
    ServerKey,
    clear_errors,
    ssl,
    ssl_get_error,
    ssl_read,
    ssl_write,
)

_SET_MIN_VERSION, _TLS_1_3, _VERIFY_PEER = 123, 0x0304, 1
_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"  # a shared key takes SHA-256
_IDENTITY = b"kvferry\0"
_POLL_IN, _POLL_OUT, _POLL_STEP_MS = select.POLLIN, select.POLLOUT, 20


_keys: dict[int, bytes] = {}  # of each connection that is shaking hands


def _give_key(connection: int, *rest: int) -> int:
    key = _keys.get(connection, b"")
    ctypes.memmove(rest[-2], key, len(key))
    return len(key)


def _give_key_and_identity(connection: int, _: int, identity: int, *rest: int) -> int:
    ctypes.memmove(identity, _IDENTITY, len(_IDENTITY))
    return _give_key(connection, *rest)


_client_key, _server_key = ClientKey(_give_key_and_identity), ServerKey(_give_key)


@functools.cache
def _context() -> int:
    context: int = ssl.SSL_CTX_new(ssl.TLS_method())
    if not (
        context
        and ssl.SSL_CTX_ctrl(context, _SET_MIN_VERSION, _TLS_1_3, None)
        and ssl.SSL_CTX_set_ciphersuites(context, _SUITES)
    ):
        raise OSError(errno.ENOTSUP, "this OpenSSL has no TLS 1.3")
    ssl.SSL_CTX_set_num_tickets(context, 0)
    ssl.SSL_CTX_set_psk_client_callback(context, _client_key)
    ssl.SSL_CTX_set_psk_server_callback(context, _server_key)
    return context


def _without_sigpipe[T](function: Callable[..., T], *arguments: object) -> T:
    """OpenSSL writes without MSG_NOSIGNAL, which is fatal if the program has restored SIGPIPE."""
    if signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        return function(*arguments)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # new threads inherit it
    try:
        return function(*arguments)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigtimedwait([signal.SIGPIPE], 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Tls:
    """Its calls raise OSError. `wait` waits until the socket has some poll event."""

    def __init__(
        self,
        sock: socket.socket,
        key: bytes,
        wait: Callable[[int], None],
        *,
        is_client: bool,
        timeout_s: float,
    ) -> None:
        self._ssl = ssl.SSL_new(_context())
        weakref.finalize(self, ssl.SSL_free, self._ssl).atexit = False
        os.set_blocking(sock.fileno(), False)
        if not (self._ssl and ssl.SSL_set_fd(self._ssl, sock.fileno())):
            raise OSError(errno.ENOMEM, "OpenSSL is out of memory")
        if is_client:  # it trusts no certificate at all
            ssl.SSL_set_verify(self._ssl, _VERIFY_PEER, None)
        shake = ssl.SSL_connect if is_client else ssl.SSL_accept
        _keys[self._ssl] = key
        try:
            while (result := self._call(shake)) < 0:
                wait(-result)
        finally:
            del _keys[self._ssl]
        if not ssl.SSL_session_reused(self._ssl):  # which is how OpenSSL says that it used the key
            raise OSError(errno.EPROTO, "it did not use the shared key")
        self._state = np.array([self._ssl, sock.fileno(), timeout_s * 1000], np.int64)
        self.handle: int = self._state.ctypes.data  # for the workers below

    @staticmethod
    def run_lanes(
        sending: bool, spans: Spans, lanes: list[tuple[int, int, int]], control: Control
    ) -> None:
        worker = _send_worker if sending else _receive_worker
        _without_sigpipe(run_lanes, worker, spans, spans, lanes, control)

    def move(self, event: int, address: int, nbytes: int) -> int:
        """Sends for POLLOUT, else receives. Gives a count, or minus the event to wait for."""
        function = ssl.SSL_write if event == select.POLLOUT else ssl.SSL_read
        return self._call(function, address, min(nbytes, RECORD_BYTES))

    def has_unread(self) -> bool:
        return bool(ssl.SSL_pending(self._ssl))

    def _call(self, function: Any, *arguments: int) -> int:
        ssl.ERR_clear_error()
        if (result := int(_without_sigpipe(function, self._ssl, *arguments))) > 0:
            return result
        reason = ssl.SSL_get_error(self._ssl, result)
        ssl.ERR_clear_error()
        if reason not in (WANT_READ, WANT_WRITE):
            raise OSError(errno.ECONNRESET, "it closed the connection, or its TLS does not verify")
        return -(select.POLLIN if reason == WANT_READ else select.POLLOUT)


@helper
def _piece(spans: Spans, offset: int, stop: int) -> tuple[int, int]:
    index = span_at(spans, offset)
    address = spans[index, ADDRESS] + offset - start_of(spans, index)
    return address, min(stop, spans[index, END], offset + RECORD_BYTES) - offset


@helper
def _gathered(spans: Spans, offset: int, stop: int, record: int) -> tuple[int, int]:
    """Small pieces share one record."""
    address, length = _piece(spans, offset, stop)
    stop, filled = min(stop, offset + RECORD_BYTES), 0
    if offset + length == stop:
        return address, length
    while offset + filled < stop:
        address, length = _piece(spans, offset + filled, stop)
        memcpy(record + filled, address, length)
        filled += length
    return record, filled


@macro
def _pump(job_address: int, sending: bool) -> int:
    job, spans, _ = job_at(job_address)
    state = numba.carray(pointer(job.handle), 3, np.int64)
    connection, fd, timeout_ms = state[0], state[1], state[2]
    record, polled = np.empty(RECORD_BYTES, np.uint8), np.empty(1, np.int64)
    record_address: Any = np.int64(record.ctypes.data)
    offset, quiet_ms, code = job.start, 0, 0
    while offset < job.stop and not code and not is_stopped(job):
        clear_errors()
        if sending:
            address, length = _gathered(spans, offset, job.stop, record_address)
            moved = ssl_write(connection, address, length)
        else:
            address, length = _piece(spans, offset, job.stop)
            moved = ssl_read(connection, address, length)
        if moved > 0:
            offset, quiet_ms = offset + moved, 0
            continue
        reason = ssl_get_error(connection, moved)
        if reason not in (WANT_READ, WANT_WRITE):
            code = errno.ECONNRESET
        elif quiet_ms >= timeout_ms:
            code = errno.EAGAIN
        else:  # in short steps, as a signal would start a long one again
            polled[0] = fd | (_POLL_IN if reason == WANT_READ else _POLL_OUT) << 32
            quiet_ms += _POLL_STEP_MS * (poll(polled.ctypes.data, 1, _POLL_STEP_MS) <= 0)
    clear_errors()
    record[0] = polled[0] = 0  # keeps them alive until here
    return fail(job, code) if code else 0


@thread_main
def _send_worker(address: int) -> int:
    return _pump(address, True)


@thread_main
def _receive_worker(address: int) -> int:
    return _pump(address, False)
