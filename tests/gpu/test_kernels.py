"""The Triton kernels against the CPU's: on a GPU if there is one, else in Triton's interpreter."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from kvferry.kv.pairing import pair
from kvferry.kv.spans import join
from kvferry.memory.copy import copy
from kvferry.memory.gpu import driver
from kvferry.memory.parallel import Control
from kvferry.settings import KIB
from tests.support.agents import random_bytes
from tests.support.remote import spawn

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def scattered(random, total, unit, most):
    """The offsets and lengths of pieces that add up to `total`, with gaps, in a random order."""
    ends = np.cumsum(random.integers(1, most // unit + 1, total // unit)) * unit
    lengths = np.diff([0, *ends[ends < total], total])
    order = random.permutation(len(lengths))
    offsets = np.empty_like(lengths)
    offsets[order] = np.cumsum(lengths[order] + unit) - lengths[order]
    return offsets, lengths


class Kernels:
    """Triton decides at import whether it interprets, so this runs in a process of its own."""

    def copy(self, seed, total, unit, most):
        from kvferry.memory.gpu import kernels, lanes

        random = np.random.default_rng(seed)
        sides = [scattered(random, total, unit, most) for _ in range(2)]
        source = torch.from_numpy(random_bytes(2 * total + 64, seed)).clone()
        expected = torch.zeros_like(source)

        def spans(*tensors):
            pieces = zip(tensors, sides, strict=True)
            return [join(each.data_ptr() + at, lengths) for each, (at, lengths) in pieces]

        copy(*spans(source, expected), Control())
        source, target = source.to(DEVICE), torch.zeros_like(source, device=DEVICE)
        tile = lanes.tile_for(*spans(source, target))
        for copies in pair(
            *spans(source, target), longest=tile.width_bytes, rows=300, nbytes=total
        ):
            table = torch.from_numpy(copies).to(DEVICE)
            kernels.enqueue_copy(table.data_ptr(), len(table), tile, 2)
        assert expected.count_nonzero() == total
        assert torch.equal(target.cpu(), expected)
        return tile

    def checksums(self):
        from kvferry.memory.gpu import checksums

        checksums._ROW_WORDS = 3000
        base = torch.from_numpy(random_bytes(60_000)).to(DEVICE).clone()
        words = base.view(torch.int64)
        tensors = [base, base[1:12], base[:0], base.view(torch.float16)[:40:2], words[:1], words[0]]
        first = checksums.checksums(tensors, 5)
        assert checksums.checksums([each.clone() for each in tensors], 5) == first
        assert not set(checksums.checksums(tensors, 6)) & set(first)
        assert len(set(checksums.checksums([base.new_zeros(n) for n in range(20)], 5))) == 20
        seen = {first[0]}
        for at in 0, 23_999, 24_000, 59_999:
            base[at] ^= 128
            seen |= {*checksums.checksums([base], 5)}
        for one, other in (1, 2), (7, 3007):  # within a row, and the same place in two
            words[[one, other]] = words[[other, one]]
            seen |= {*checksums.checksums([base], 5)}
        return len(seen)

    def assembly(self, name, constants):
        """For an H100, which needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        from kvferry.memory.gpu import kernels

        kernel = getattr(kernels, name)
        types = ["i64", "i64"] if name == "copy_kernel" else ["*i64", "*i64", "i64"]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, values)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernels.WARPS})
        assert compiled.asm["cubin"]
        return compiled.asm["ptx"]


@pytest.fixture(scope="module")
def running():
    with spawn(Kernels, env={"TRITON_INTERPRET": str(int(DEVICE == "cpu"))}) as worker:
        yield worker


@pytest.mark.parametrize(
    ("total", "unit", "most", "tile"),
    [
        (1024 * KIB, 16, 200 * KIB, [1, 32 * KIB, True]),
        (512 * KIB, 16, 20 * KIB, [8, 4 * KIB, True]),
        (128 * KIB, 16, 600, [128, 256, True]),
        (16, 16, 16, [128, 256, True]),
        (50_001, 1, 700, [16, 256, False]),
        (50_000, 8, 3000, [16, 256, False]),
    ],
)
def test_a_gather_and_scatter_gives_what_the_cpu_kernel_does(running, total, unit, most, tile):
    assert [running.copy(seed, total, unit, most) for seed in range(3)] == [tile] * 3


def test_a_checksum_notices_any_change_and_nothing_else(running):
    assert running.checksums() == 7


def test_they_compile_for_an_h100_and_move_16_bytes_an_instruction(folder):
    from kvferry.memory.gpu.kernels import ALIGNED_TILES, BYTE_TILE

    with spawn(Kernels, env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}) as compiler:
        for tile in ALIGNED_TILES:
            assembly = compiler.assembly("copy_kernel", tile)
            assert "ld.global.v4.b32" in assembly
            assert set(re.findall(r"st\.global\S*", assembly)) == {"st.global.v4.b32"}
        assert "st.global.b8" in compiler.assembly("copy_kernel", BYTE_TILE)
        assert "ld.global" in compiler.assembly("checksum_kernel", [2048])


def test_the_drivers_calls_and_numbers_are_those_of_cuda_h():
    import triton

    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    handles = "CUcontext", "CUstream", "CUevent"
    scalars = {"CUdeviceptr": "c_ulong", "size_t": "c_ulong", "unsigned int": "c_uint"}
    scalars |= {"unsigned char": "c_ubyte", "CUipcMemHandle": "IpcHandle"}

    def ctype(parameter):
        kind = parameter.strip().rpartition(" ")[0]
        return "c_void_p" if "*" in parameter or kind in handles else scalars.get(kind, "c_int")

    for name, arguments in driver.SIGNATURES.items():
        plain = name.removesuffix("_v2")
        forms = re.findall(rf"CUresult CUDAAPI {plain}\(([^)]*)\)", header)
        is_renamed = re.search(rf"#define {plain} +\S*{plain}_v2", header)
        if name != "cuMemcpyBatchAsync":
            assert bool(is_renamed) == (name != plain), name
            forms = forms[:1]
        declared = [[ctype(each) for each in form.split(",")] for form in forms]
        assert [argument.__name__ for argument in arguments] in declared, name
    numbers = {name: n for name, n in vars(driver).items() if name.isupper() and type(n) is int}
    for name, number in numbers.items():
        found = re.search(rf"\bCU(?:DA)?_{name} +=? *(0x[0-9a-f]+|\d+)", header)
        assert int(found[1], 0) == number, name
    assert len(numbers) > 10
