"""The schedule of faults, which is a function of the seed, and the damage done to disks."""

import contextlib
import os
from typing import NamedTuple

from benchmarks.drill.plan import (
    BUCKET_FAULTS,
    BUCKET_FREEZE,
    BUCKET_STOP,
    BUCKET_THROTTLE,
    DAMAGED_STORES,
    DISK_STORES,
    EIO,
    EMFILE,
    ENGINES,
    ENOSPC,
    LEASE_S,
    NODES,
    ROLES,
    SYSCALL_FAULTS,
    THREAD_LIMIT,
    is_steady,
)
from kvferry.cluster.etcd import LEASE_S as LISTING_S

DAMAGES = ("flip", "truncate", "delete")
# Every drill must have each of these kinds. So that a short one does, they precede the decks.
_FIRST_CARDS = (
    (BUCKET_THROTTLE, "bucket"),
    (ENOSPC, "store-a"),
    (EMFILE, "store-disk"),
    (THREAD_LIMIT, "node-a"),
    (EIO, "store-steady"),
    (BUCKET_STOP, "bucket"),
    (BUCKET_FREEZE, "bucket"),
)
_LONG_SHARE = 0.15
_NEWEST_FILES, _FLIPPED_BYTES = 24, 8


class Fault(NamedTuple):
    kind: str
    role: str
    delay_s: float  # into its round
    outage_s: float  # until the thaw or the restart


def schedule(options, rounds):
    """One a round, dealt from shuffled decks that hold every kind of fault for every role."""
    dice = options.dice("faults")
    deck = list(_FIRST_CARDS)
    busy_until = dict.fromkeys([*ROLES, "bucket"], 0.0)
    for number in range(rounds):
        now = number * options.round_s
        if not any(busy_until[role] <= now for _, role in deck):
            deck += dice.sample(cards := _cards(), len(cards))
        deck.remove(card := min(deck, key=lambda card: max(now, busy_until[card[1]])))
        kind, role = card
        outage_s = dice.uniform(0, 1.75 * LEASE_S)  # on both sides of a timeout and of a lease
        if kind in SYSCALL_FAULTS + BUCKET_FAULTS:
            outage_s = options.round_s + outage_s / 2  # into the next round's operations
        elif role in ("etcd", *NODES) and dice.random() < _LONG_SHARE:
            outage_s += LISTING_S
        if kind not in DAMAGES:
            busy_until[role] = now + outage_s + options.round_s
        yield Fault(kind, role, dice.uniform(0.005, 0.1), outage_s)


def _cards():
    cards = [("freeze", role) for role in ROLES + ENGINES]
    mortal = [role for role in ROLES if not is_steady(role)]
    cards += [(kind, role) for kind in ("kill", "terminate") for role in mortal]
    cards += [(kind, role) for kind in DAMAGES for role in DAMAGED_STORES]
    cards += [(kind, role) for kind in (EMFILE, THREAD_LIMIT) for role in ROLES if role != "etcd"]
    cards += [(kind, role) for kind in (ENOSPC, EIO) for role in DISK_STORES]
    return cards + [(kind, "bucket") for kind in BUCKET_FAULTS] * 2


def damage(folder, kind, dice):
    """Harms one of the newest files, which are the likeliest to be read. False if there is none."""
    files = [*folder.glob("*.data"), *folder.glob("*.index")]
    files = sorted(files, key=lambda path: path.name.split(".")[-2:])[-_NEWEST_FILES:]
    for path in dice.sample(files, len(files)):
        with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            if not (size := os.fstat(file.fileno()).st_size):
                continue
            if kind == "delete":
                path.unlink()
            elif kind == "truncate":
                file.truncate(dice.randrange(size))
            else:
                for offset in dice.sample(range(size), min(size, _FLIPPED_BYTES)):
                    if byte := os.pread(file.fileno(), 1, offset):
                        os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << offset % 8]), offset)
            return True
    return False
