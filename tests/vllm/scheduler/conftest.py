import contextlib
import dataclasses
import logging

import pytest

import kvferry
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.vllm.support.checkpoints import save_checkpoint
from tests.vllm.support.simulated import Engine, Plan


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture
def store(address):
    """A client of a store in this process."""
    with (
        StoreServer([parse_address(address)], load_settings({"memory": "16MiB"})),
        kvferry.connect(address) as client,
    ):
        yield client


@pytest.fixture
def start(checkpoint, address, caplog):
    """Starts engines that name one store. It runs only if the test also asks for `store`."""
    caplog.set_level(logging.DEBUG, "kvferry")
    fields = {field.name for field in dataclasses.fields(Plan)}
    with contextlib.ExitStack() as stack:

        def start(plan=None, *, checkpoint=checkpoint, **options):
            changes = {name: options.pop(name) for name in fields & options.keys()}
            plan = dataclasses.replace(plan or Plan(), **changes)
            engine = Engine(checkpoint, plan, **{"store": address} | options)
            stack.callback(engine.close)
            return engine

        yield start
    assert "unexpectedly" not in "".join(each.message for each in caplog.get_records("call"))
