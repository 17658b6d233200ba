"""The process of a client or an engine. On SIGTERM it closes everything, with work in flight."""

import contextlib
import faulthandler
import logging
import signal
import sys
import threading

import msgspec

from benchmarks.drill.client import ClientLane
from benchmarks.drill.durable import DurableLane
from benchmarks.drill.engine import EngineLane
from benchmarks.drill.interrupts import InterruptedLane
from benchmarks.drill.journal import Journal
from benchmarks.drill.lane import StopFlag
from benchmarks.drill.plan import (
    DURABLE_LANE,
    DURABLE_NAMESPACE,
    DURABLE_ROUTES,
    ENGINES,
    INTERRUPTED_LANE,
    Plan,
    is_steady,
    lanes_of,
    stores_of,
)
from benchmarks.drill.plants import plant
from benchmarks.drill.syscalls import SyscallInjector
from kvferry.cluster.connect import open_store
from kvferry.settings import load_settings


def open_lanes(role, plan, stopping, cleanup):
    def open_client(name, namespace):
        first_tier = "off" if is_steady(role) else plan.unix("node-a")
        settings = {"store": plan.address(name), "first_tier": first_tier, "namespace": namespace}
        return cleanup.enter_context(open_store(load_settings(settings)))

    journal = Journal(plan)
    stores = {name: open_client(name, role.partition("-")[0]) for name in stores_of(role)}
    for number, lane in enumerate(lanes_of(role)):
        common = lane, plan, journal, stopping
        if role in ENGINES:
            name = list(stores)[number % len(stores)]
            yield EngineLane(*common, store=stores[name], store_name=name, cleanup=cleanup)
        else:
            yield ClientLane(*common, store=stores[lane.split(".")[1]])
    if INTERRUPTED_LANE.startswith(f"{role}."):
        yield InterruptedLane(INTERRUPTED_LANE, plan, journal, stopping, stores=stores)
    if DURABLE_LANE.startswith(f"{role}."):
        own_stores = {name: open_client(name, DURABLE_NAMESPACE) for name in DURABLE_ROUTES}
        yield DurableLane(DURABLE_LANE, plan, journal, stopping, stores=own_stores)


def main(role, plan):
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    faulthandler.register(signal.SIGUSR1)
    SyscallInjector(plan, role).install()
    stopping = StopFlag()
    with contextlib.ExitStack() as cleanup:
        lanes = list(open_lanes(role, plan, stopping, cleanup))
        if role == "client-steady":
            plant(plan, lanes)
        signal.signal(signal.SIGTERM, stopping.handle_signal)
        *other_lanes, main_lane = lanes
        threads = [threading.Thread(target=lane.run, name=lane.name) for lane in other_lanes]
        for thread in threads:
            thread.start()
        main_lane.run()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main(sys.argv[1], msgspec.json.decode(sys.argv[2], type=Plan))
