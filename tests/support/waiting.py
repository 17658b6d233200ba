import threading
import time

import psutil


def eventually(condition, timeout_s=15):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def resources(pid=None):
    """What a leak would add to: descriptors, shared mappings and, here, kvferry's threads."""
    process = psutil.Process(pid)
    mapped = sum("memfd:kvferry" in each.path for each in process.memory_maps(grouped=False))
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("kvferry")]
    return process.num_fds(), mapped, process.num_threads() if pid else len(ours)


def at_most(baseline, pid=None):
    return all(now <= then for now, then in zip(resources(pid), baseline, strict=True))


def freeze(process):
    """Returns once every thread of the process has stopped."""
    handle = psutil.Process(process.pid)
    handle.suspend()
    threads = [psutil.Process(thread.id) for thread in handle.threads()]
    eventually(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))
    return handle
