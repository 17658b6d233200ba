"""Stages find each other at the released socket address."""

import os
from pathlib import Path

from blake3 import blake3

from kvferry.engines.omni.connector import KVFerryConnector


def test_mailbox_listens_at_released_address(folder):
    """The address covers the user id, so the test pins the hashed text and not its digest."""
    text = f"{os.geteuid()} ('mailbox', 1, '{folder.name}', 'the edge from stage 0 to stage 1')"
    expected_address = f"@kvferry-{blake3(text.encode()).hexdigest(16)}"
    with KVFerryConnector({"stage_id": 1, "namespace": folder.name, "memory": "16MiB"}):
        assert expected_address in Path("/proc/net/unix").read_text().split()
