"""Pure descriptions of KV caches: keys, layouts, plans to copy them, and ways to resume."""

from kvferry.kv.layout import Layout, Shard, divide
from kvferry.kv.resuming import Group, Replay, Resume, Stored, resume
from kvferry.kv.slots import PAD_SLOT, replay_slots

__all__ = [
    "PAD_SLOT",
    "Group",
    "Layout",
    "Replay",
    "Resume",
    "Shard",
    "Stored",
    "divide",
    "replay_slots",
    "resume",
]
