"""NIXL, gloo and Mooncake's transfer engine. What they can prepare ahead is not timed."""

import os
import threading

import numpy as np

from benchmarks.processes import HOST, free_port
from kvferry.bench.harness import TransferEnd, private_memory


class Nixl(TransferEnd):
    """Options: `op`, READ or WRITE; `progress_thread` for the passive side; and `errors`."""

    def __init__(self, side, total_bytes, options):
        from nixl import nixl_agent, nixl_agent_config

        super().__init__(side, total_bytes, options)
        self.pushes = options["op"] == "WRITE"
        has_thread = bool(side) and options["progress_thread"]
        config = nixl_agent_config(enable_prog_thread=has_thread, backends=[])
        self.agent = nixl_agent(f"end{side}", config)
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": options.get("errors", "none")})
        self.agent.register_memory([(self.memory.ctypes.data, self.memory.nbytes, 0, "")], "DRAM")

    def introduce(self, metadata):
        self.agent.add_remote_agent(bytes.fromhex(metadata))
        if not self.options["progress_thread"]:
            threading.Thread(target=self.poll, daemon=True).start()
        return self.agent.get_agent_metadata().hex(), self.memory.ctypes.data

    def poll(self):
        while True:
            self.agent.get_new_notifs()

    def connect(self, far):
        metadata, self.far_base = far.introduce(self.agent.get_agent_metadata().hex())
        self.far_name = self.agent.add_remote_agent(bytes.fromhex(metadata))

    def prepare(self, far, block_bytes):
        def side(name, base, number):
            starts = base + block_bytes * np.arange(len(self.rows(block_bytes)))
            table = np.stack([starts, np.full_like(starts, block_bytes), 0 * starts], axis=1)
            descriptors = self.agent.prep_xfer_dlist(name, table.astype(np.uint64), "DRAM")
            return descriptors, self.slots(block_bytes, number).astype(np.int32)

        self.sides = (
            *side("NIXL_INIT_AGENT", self.memory.ctypes.data, 0),
            *side(self.far_name, self.far_base, 1),
        )
        request = self.agent.make_prepped_xfer(self.options["op"], *self.sides)

        def move():
            status = self.agent.transfer(request)
            while status == "PROC":
                status = self.agent.check_xfer_state(request)

        return move


class Gloo(TransferEnd):
    """Gathers into a 2 MiB buffer, sends it and scatters it. Blocks that large go directly."""

    STAGING_BYTES = 2 << 20
    pushes = True

    def join(self, port):
        import torch

        self.torch = torch
        torch.set_num_threads(1)
        torch.distributed.init_process_group(
            "gloo", f"tcp://{HOST}:{port}", rank=self.side, world_size=2
        )

    def connect(self, far):
        port = free_port()
        far.begin("join", port)
        self.join(port)
        far.finish()

    def plan(self, block_bytes):
        torch = self.torch
        self.pages = torch.from_numpy(self.rows(block_bytes)).view(torch.int64)
        step = max(1, self.STAGING_BYTES // block_bytes)
        self.groups = torch.from_numpy(self.slots(block_bytes)).split(step)
        self.staging = (
            torch.from_numpy(private_memory(step * block_bytes)).view(torch.int64).view(step, -1)
        )

    def pump(self):
        is_sender = self.side == 0
        for group in self.groups:
            is_staged = len(group) > 1
            buffer = self.staging[: len(group)] if is_staged else self.pages[int(group)]
            if is_sender:
                if is_staged:
                    self.torch.index_select(self.pages, 0, group, out=buffer)
                self.torch.distributed.send(buffer, 1 - self.side)
            else:
                self.torch.distributed.recv(buffer, 1 - self.side)
                if is_staged:
                    self.pages.index_copy_(0, group, buffer)

    def prepare(self, far, block_bytes):
        far.plan(block_bytes)
        self.plan(block_bytes)
        return lambda: (far.begin("pump"), self.pump(), far.finish())


class MooncakeEngine(TransferEnd):
    """Options: `op`, read or write."""

    BATCH = 1024

    def __init__(self, side, total_bytes, options):
        from mooncake.engine import TransferEngine

        super().__init__(side, total_bytes, options)
        self.pushes = options["op"] == "write"
        self.engine = TransferEngine()
        self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "")
        self.engine.register_memory(self.memory.ctypes.data, self.memory.nbytes)

    def whereabouts(self):
        return f"{HOST}:{self.engine.get_rpc_port()}", self.memory.ctypes.data

    def connect(self, far):
        self.far_name, self.far_base = far.whereabouts()
        # Its caller spins while it waits, and would take a core from the threads that work.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    def prepare(self, far, block_bytes):
        ours = (self.memory.ctypes.data + self.slots(block_bytes) * block_bytes).tolist()
        theirs = (self.far_base + self.slots(block_bytes, 1) * block_bytes).tolist()
        parts = [slice(start, start + self.BATCH) for start in range(0, len(ours), self.BATCH)]
        calls = [(ours[part], theirs[part], [block_bytes] * len(ours[part])) for part in parts]
        transfer = getattr(self.engine, f"batch_transfer_sync_{self.options['op']}")
        return lambda: [transfer(self.far_name, *call) for call in calls]
