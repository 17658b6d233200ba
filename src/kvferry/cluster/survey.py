"""One round trip to every replica of some keys, which also brings the clears into step."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from kvferry.cluster.node import Checkout, Node
from kvferry.cluster.placement import Placed, Placement
from kvferry.cluster.roster import WITNESSES, Roster, View
from kvferry.errors import PeerError, PeerTimeoutError, ProtocolError
from kvferry.native.interrupts import call_with_cleanup
from kvferry.native.jit import BOOL, BYTES, INT_ROWS, Bytes, Ints, array, kernel
from kvferry.native.tasks import Task, TaskGroup
from kvferry.settings import KIB
from kvferry.store.masks import Mask
from kvferry.store.messages import IN_BUCKET, ON_DISK, Flags, Keys, Whereabouts
from kvferry.transfer.channel import Channel, timeout_error
from kvferry.transfer.pool import reply_poll_s

MAX_ROUNDS = 32
_PIPELINED_BYTES = 64 * KIB  # what a socket takes without blocking
_LEAST_WAIT_S = 0.05


class Survey(NamedTuple):
    view: View
    stamp: bytes  # of the clears that every node that answered had applied
    placed: Placed
    answers: Bytes
    places: Ints  # of the answer for each cell of `placed.owners`

    def present(self) -> Mask:
        """For each cell of `placed.owners`."""
        return self.answers[self.places] >= ON_DISK

    def sources(self) -> Mask:
        """As `present`. Every node has what the bucket has, but only replicas are to fetch it."""
        told = self.answers[self.places]
        is_local, is_shared = (told >= ON_DISK) & (told != IN_BUCKET), told == IN_BUCKET
        is_shared[:, : -self.view.replicas] &= ~is_shared[:, -self.view.replicas :].any(1)[:, None]
        return np.asarray(np.where(is_local.any(axis=1, keepdims=True), is_local, is_shared))

    def flags(self) -> list[bool]:
        flags: list[bool] = self.whereabouts(as_flags=True).view(np.bool_).tolist()
        return flags

    def whereabouts(self, *, as_flags: bool = False) -> Bytes:
        out = np.empty(len(self.places), np.uint8)
        _combine(self.answers, self.places, as_flags, out)
        return out


@kernel(BYTES, INT_ROWS, BOOL, array(np.uint8, writable=True))
def _combine(answers: Bytes, places: Ints, as_flags: bool, out: Bytes) -> None:
    """The answer of the first node that has the key, as a get reads there; else the most known."""
    for index in range(len(places)):
        told = 0
        for rank in range(places.shape[1]):
            answer = answers[places[index, rank]]
            if told < ON_DISK:
                told = max(told, answer)
            elif told == IN_BUCKET and answer >= ON_DISK:
                told = answer
        out[index] = int(told >= ON_DISK) if as_flags else told


class Surveyor:
    """Thread-safe."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._latest: tuple[View, Placement] | None = None

    def survey(self, keys: Keys, refresh: bool = False, prefetch: bool = True) -> Survey:
        """Asks again if a node fails or is out of step, so that no stale answer is ever used."""
        roster = self._roster
        for _ in range(MAX_ROUNDS):
            view, stamp = roster.view(), roster.clears.stamp
            placement = self._placement(view)
            placed = placement.place(keys)
            shares, places = placement.split(keys, placed.owners)
            # Any one of them may know of a clear that the others, and this client, have missed.
            for witness in view.witnesses:
                if len(shares) < WITNESSES and witness not in shares:
                    shares[witness] = Keys(keys.namespace, b"", b"")
            requests = {
                view.nodes[at]: Whereabouts(share, refresh, prefetch)
                for at, share in shares.items()
            }
            replies = self._ask(requests)
            answers = [replies[node].flags for node in requests if node in replies]
            if behind := [node for node, reply in replies.items() if reply.stamp != stamp]:
                if len(roster.meet(behind)) and roster.clears.stamp != stamp:
                    roster.meet(list(replies))
            elif len(answers) == len(requests):
                return Survey(view, stamp, placed, np.frombuffer(b"".join(answers), "u1"), places)
        raise PeerError(f"The nodes of {roster.address} keep failing or being cleared. Retry.")

    def _placement(self, view: View) -> Placement:
        if not (latest := self._latest) or latest[0] is not view:
            latest = self._latest = view, Placement(view.cards, view.replicas, view.first_tier)
        return latest[1]

    def _ask(self, requests: dict[Node, Whereabouts]) -> dict[Node, Flags]:
        """Returns the replies of the nodes that answered."""
        checkout, group = Checkout(), TaskGroup(self._roster.workers.submit)

        def end_requests() -> None:
            for node in requests:
                node.close_channels(checkout)
            group.close()

        replies = call_with_cleanup(lambda: self._exchange(requests, checkout, group), end_requests)
        for node, reply in list(replies.items()):
            if len(reply.flags) != len(requests[node].keys.lengths):
                node.fail(ProtocolError(f"{node.address} answered for another number of keys."))
                del replies[node]
        return replies

    def _exchange(
        self, requests: dict[Node, Whereabouts], checkout: Checkout, group: TaskGroup
    ) -> dict[Node, Flags]:
        """Sends to all, then receives from all. What could block before that gets a thread."""
        timeout_s = self._roster.settings.timeout_s
        sent: dict[Node, Channel] = {}
        tasks: dict[Node, Task[Flags | None]] = {}
        replies: dict[Node, Flags] = {}
        for node, request in requests.items():
            is_small = len(request.keys.data) + len(request.keys.lengths) <= _PIPELINED_BYTES
            if is_small and (channel := node.acquire_channel(checkout)):
                if not channel.poll_s and node.welcome:
                    channel.poll_s = reply_poll_s(node.welcome)
                try:
                    channel.send(request)
                except PeerError as error:
                    node.fail(error)
                else:
                    sent[node] = channel
            else:
                tasks[node] = group.start(partial(node.ask, request, Flags))
        deadline = time.monotonic() + timeout_s
        for node, channel in sent.items():
            channel.timeout_s = max(_LEAST_WAIT_S, deadline - time.monotonic())
            try:
                replies[node] = channel.expect(Flags)
            except PeerTimeoutError:
                node.fail(timeout_error(channel.label, timeout_s))
            except PeerError as error:
                node.fail(error)
            else:
                channel.timeout_s = timeout_s
                node.release_channel(channel)
        for node, task in tasks.items():
            if reply := task.result():
                replies[node] = reply
        return replies
