"""The system's OpenSSL, for Python and for kernels.

The standard library's `ssl` takes the GIL for each 16 KiB, which beside a busy thread is 3 MB/s.
Importing this raises OSError where there is no OpenSSL 3.
"""

import ctypes
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from typing import Any

from llvmlite.binding import add_symbol
from numba import types

WANT_READ, WANT_WRITE = 2, 3
RECORD_BYTES = 16 << 10

ClientKey = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint, c_void_p, c_uint)
ServerKey = ctypes.CFUNCTYPE(c_uint, c_void_p, c_void_p, c_void_p, c_uint)

# It is used only on sockets that do not block, so its calls keep the GIL.
ssl = ctypes.PyDLL("libssl.so.3")
for _name, _result, _arguments in (
    ("TLS_method", c_void_p, ()),
    ("SSL_CTX_new", c_void_p, (c_void_p,)),
    ("SSL_CTX_ctrl", c_long, (c_void_p, c_int, c_long, c_void_p)),
    ("SSL_CTX_set_ciphersuites", c_int, (c_void_p, c_char_p)),
    ("SSL_CTX_set_num_tickets", c_int, (c_void_p, c_size_t)),
    ("SSL_set_verify", None, (c_void_p, c_int, c_void_p)),
    ("SSL_CTX_set_psk_client_callback", None, (c_void_p, ClientKey)),
    ("SSL_CTX_set_psk_server_callback", None, (c_void_p, ServerKey)),
    ("SSL_new", c_void_p, (c_void_p,)),
    ("SSL_free", None, (c_void_p,)),
    ("SSL_set_fd", c_int, (c_void_p, c_int)),
    ("SSL_connect", c_int, (c_void_p,)),
    ("SSL_accept", c_int, (c_void_p,)),
    ("SSL_session_reused", c_int, (c_void_p,)),
    ("SSL_pending", c_int, (c_void_p,)),
    ("SSL_read", c_int, (c_void_p, c_void_p, c_int)),
    ("SSL_write", c_int, (c_void_p, c_void_p, c_int)),
    ("SSL_get_error", c_int, (c_void_p, c_int)),
    ("ERR_clear_error", None, ()),
):
    getattr(ssl, _name).restype, getattr(ssl, _name).argtypes = _result, _arguments


def _for_kernels(name: str, arity: int) -> Any:
    add_symbol(f"kvferry_{name}", ctypes.cast(getattr(ssl, name), c_void_p).value)
    return types.ExternalFunction(f"kvferry_{name}", types.int32(*[types.int64] * arity))


ssl_read, ssl_write = _for_kernels("SSL_read", 3), _for_kernels("SSL_write", 3)
ssl_get_error, clear_errors = _for_kernels("SSL_get_error", 2), _for_kernels("ERR_clear_error", 0)
