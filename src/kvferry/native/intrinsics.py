"""Instructions that Numba has no words for. LLVM lowers them for x86-64 and for Arm."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE_BYTES = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _instruction(result: Any, arity: int) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that emits IR into one that kernels call with `arity` integers."""

    def decorate(emit: Callable[..., Any]) -> Any:
        typed = result(*[types.int64] * arity), lambda _, builder, __, args: emit(builder, *args)
        typers = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed]
        return intrinsic(typers[arity])

    return decorate


@_instruction(types.voidptr, 1)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I8.as_pointer())


@_instruction(types.int64, 1)
def load_word(builder: Any, address: Any) -> Any:
    """Reads eight bytes at any alignment."""
    return builder.load(builder.inttoptr(address, _I64.as_pointer()), align=1)


@_instruction(types.int32, 1)
def load_int(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _I32.as_pointer()))


@_instruction(types.void, 2)
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copies a cache line to an aligned target without reading the target into the cache."""
    line = ir.VectorType(_I64, LINE_BYTES // 8).as_pointer()
    value = builder.load(builder.inttoptr(source, line), align=1)
    store = builder.store(value, builder.inttoptr(target, line), align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_instruction(types.void, 1)
def prefetch(builder: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    read, keep_close, data = _I32(0), _I32(3), _I32(1)
    builder.call(function, [builder.inttoptr(address, _I8.as_pointer()), read, keep_close, data])


@_instruction(types.int64, 0)
def two_spare_words(builder: Any) -> Any:
    """Their address, on the stack."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _I64, 2), _I64)


@_instruction(types.void, 0)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@_instruction(types.int64, 1)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _I64.as_pointer()), "monotonic", 8)


@_instruction(types.int64, 2)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Returns the value before the addition."""
    word = builder.inttoptr(address, _I64.as_pointer())
    return builder.atomic_rmw("add", word, amount, "monotonic")


@_instruction(types.int64, 2)
def call(builder: Any, entry: Any, argument: Any) -> Any:
    """Runs a `thread_main` function on the calling thread."""
    function = builder.inttoptr(entry, ir.FunctionType(_I64, [_I64]).as_pointer())
    return builder.call(function, [argument])
