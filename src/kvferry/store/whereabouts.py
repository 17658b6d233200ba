"""Why a key is absent, by the eviction policy's history, and which tier a present one is from."""

from kvferry.native.jit import INTS, Bytes, Ints, array, kernel
from kvferry.store.eviction.uses import is_in_history
from kvferry.store.messages import EVICTED, IN_MEMORY, UNSEEN
from kvferry.store.tables import PUT, TABLES, Tables


@kernel(TABLES, INTS, INTS, array("u1", writable=True))
def tell_all(tables: Tables, rows: Ints, digests: Ints, out: Bytes) -> None:
    for index in range(len(rows)):
        if rows[index]:
            unread = tables.entries[rows[index]].unread
            out[index] = unread if unread > PUT else IN_MEMORY
        else:
            out[index] = EVICTED if is_in_history(tables, digests[index]) else UNSEEN
