"""What the machine can do with no protocol, no leases and every address worked out beforehand."""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from kvferry.bench.harness import StoreClient, TransferEnd, private_memory
from kvferry.memory.parallel import usable_threads
from kvferry.native.intrinsics import LINE_BYTES, fence, stream_line
from kvferry.native.libc import IOV_MAX

THREADS = usable_threads()
pool = ThreadPoolExecutor(max(1, THREADS - 1))
libc = ctypes.CDLL(None, use_errno=True)
libc.process_vm_readv.restype = libc.sendmsg.restype = libc.recvmsg.restype = ctypes.c_ssize_t


def in_parallel(function, *lists):
    own, *others = zip(*lists, strict=True)
    pending = [pool.submit(function, *arguments) for arguments in others]
    function(*own)
    for future in pending:
        future.result()


def iovec_batches(base, slots, block_bytes):
    """For each thread, arrays of as many iovecs as one system call takes."""
    iovecs = np.stack([base + slots * block_bytes, np.full_like(slots, block_bytes)], axis=1)
    return [
        [share[start : start + IOV_MAX] for start in range(0, len(share), IOV_MAX)]
        for share in np.array_split(iovecs, THREADS)
    ]


@numba.njit(nogil=True)
def stream_blocks(targets, sources, block_bytes):
    for index in range(len(targets)):
        for offset in range(0, block_bytes, LINE_BYTES):
            stream_line(targets[index] + offset, sources[index] + offset)
    fence()


def streamer(targets, sources, block_bytes):
    shares = np.array_split(targets, THREADS), np.array_split(sources, THREADS)
    return lambda: in_parallel(stream_blocks, *shares, [block_bytes] * THREADS)


class CopyLimit(TransferEnd):
    """Non-temporal stores within one process."""

    def connect(self, far):
        self.source = CopyLimit(1, self.total_bytes, {})

    def prepare(self, far, block_bytes):
        self.source.fill(block_bytes)
        targets, sources = (
            end.memory.ctypes.data + end.slots(block_bytes) * block_bytes
            for end in (self, self.source)
        )
        return streamer(targets, sources, block_bytes)


class StoreLimit(StoreClient):
    """The same copy, into and out of a third buffer."""

    def start(self, nbytes):
        self.kept = private_memory(nbytes // 2)
        return private_memory(nbytes)

    def prepare(self, entry_bytes, keys):
        source, kept, target = (
            memory.ctypes.data + np.arange(len(keys)) * entry_bytes
            for memory in (self.source, self.kept, self.target)
        )
        self.keys = set(keys)
        return streamer(kept, source, entry_bytes), streamer(target, kept, entry_bytes)

    def count_present(self, keys):
        return len(self.keys.intersection(keys))

    def clear(self):
        pass

    def close(self):
        pass


class CmaLimit(TransferEnd):
    def whereabouts(self):
        return os.getpid(), self.memory.ctypes.data

    def connect(self, far):
        self.pid, self.far_base = far.whereabouts()

    def prepare(self, far, block_bytes):
        local = iovec_batches(self.memory.ctypes.data, self.slots(block_bytes), block_bytes)
        remote = iovec_batches(self.far_base, self.slots(block_bytes, 1), block_bytes)

        def read(ours, theirs):
            for into, out_of in zip(ours, theirs, strict=True):
                count = ctypes.c_ulong(len(into))
                libc.process_vm_readv(
                    self.pid, into.ctypes, count, out_of.ctypes, count, ctypes.c_ulong(0)
                )

        return lambda: in_parallel(read, local, remote)


class TcpLimit(TransferEnd):
    """Iovecs over one connection a thread, with the socket options that measure best."""

    def listen(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()

    def accept(self):
        self.tune([self.listener.accept()[0] for _ in range(THREADS)])

    def connect(self, far):
        address = tuple(far.listen())
        self.tune([socket.create_connection(address) for _ in range(THREADS)])
        far.accept()

    def tune(self, sockets):
        self.sockets = sockets
        for sock in sockets:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                sock.setsockopt(socket.SOL_SOCKET, option, 512 << 10)

    def plan(self, block_bytes):
        self.batches = iovec_batches(self.memory.ctypes.data, self.slots(block_bytes), block_bytes)

    def pump(self):
        call, flags = (libc.sendmsg, 0) if self.side else (libc.recvmsg, int(socket.MSG_WAITALL))

        def lane(sock, batches):
            for iovecs in batches:
                header = np.array([0, 0, iovecs.ctypes.data, len(iovecs), 0, 0, 0])
                call(sock.fileno(), header.ctypes, flags)

        in_parallel(lane, self.sockets, self.batches)

    def prepare(self, far, block_bytes):
        far.plan(block_bytes)
        self.plan(block_bytes)
        return lambda: (far.begin("pump"), self.pump(), far.finish())
