"""An engine of one rank, whose tokens have 8 KiB of KV each, in scattered blocks."""

import itertools
import os
import threading
import time

import numpy as np

import kvferry
from kvferry.bench.harness import WrongBytesError
from kvferry.cache.claims import Claims
from kvferry.cache.jobs import Lend, Load, Save
from kvferry.cache.manifest import Endpoint, new_manifest
from kvferry.cache.prefix import Stretch
from kvferry.cache.rank import RankCache
from kvferry.cache.sharing import SharedPrefixes
from kvferry.kv.keys import BLOCK_TOKENS, Chain, Identity
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape

TOKEN_BYTES = 8192
_STEP_S = 0.001
_PENDING_SAVES = 8


class Engine:
    def __init__(self, address, tokens, seed, settings):
        self._tokens, self._agent = tokens, kvferry.Agent(**settings)
        self._blocks = np.random.default_rng(seed).permutation(tokens // BLOCK_TOKENS).tolist()
        self._memory = self._agent.allocate((16, 2, len(self._blocks), 2, 16, 16), np.uint64)
        pages = kvferry.paged_kv([*map(tuple, self._memory)], "block head token dim")
        self._shape = Shape((Group(),), ((Part("kv", pages.layout.shard),),))
        self._shared, self._claims = SharedPrefixes(kvferry.connect(address)), Claims(self._agent)
        regions = [self._agent.register(pages)]
        self._cache = RankCache(self._agent, regions, self._shape, 0, self._shared)
        self._ids, self._ended, self._pending_saves = itertools.count(), {}, 0
        self._copies, self._saves, self._stepped = [], set(), threading.Condition()
        threading.Thread(target=self._schedule, daemon=True).start()

    def _kv(self, position):
        return np.arange(TOKEN_BYTES * 2).reshape(16, 2, 2, 16, 16) + (position << 32)

    def fill(self):
        for position, block in enumerate(self._blocks):
            self._memory[:, :, block] = self._kv(position)

    def wipe(self):
        self._memory.fill(0)

    def check(self):
        for position, block in enumerate(self._blocks):
            if not np.array_equal(self._memory[:, :, block], self._kv(position)):
                raise WrongBytesError(f"Block {position} of the prompt is wrong.")

    def _schedule(self):
        while True:
            time.sleep(_STEP_S)
            with self._stepped:
                for job_id, failure in self._cache.take_ended():
                    self._ended[job_id] = failure
                    self._saves.discard(job_id)
                    self._stepped.notify()
                self._copies += self._cache.take_copies()
            while len(self._saves) < self._pending_saves:
                new = os.urandom(16)
                keys = [b"%s%d" % (new, at) for at in range(len(self._blocks))]
                self._saves.add(job_id := next(self._ids))
                self._cache.start(Save(job_id, self._stretches(keys)))

    def _stretches(self, keys):
        return [Stretch(0, 0, self._tokens, self._blocks, keys)]

    def _run(self, kind, keys, *manifest):
        self._cache.start(job := kind(next(self._ids), self._stretches(keys), *manifest))
        with self._stepped:
            self._stepped.wait_for(lambda: job.id in self._ended)
        if failure := self._ended.pop(job.id):
            raise WrongBytesError(f"A {kind.__name__} ended as {failure}.")

    def _chain(self):
        return Chain(Identity(weights=b"", config=b"", kv_dtype="uint64"), np.arange(self._tokens))

    def save(self):
        self._run(Save, self._chain().keys(self._tokens))

    def load(self):
        chain = self._chain()
        self._run(
            Load, chain.keys(self._shared.look_up(self._shape, chain, 0, self._tokens).tokens)
        )

    def lend(self):
        """A ticket, and the seconds that it took."""
        began, key = time.perf_counter(), b"prompt"
        endpoints = (Endpoint(self._agent.addresses, self._agent.boot),)
        terms = {"secret": os.urandom(16), "model": bytes(16), "key": key, "ttl_s": 30}
        manifest = new_manifest(self._shape, endpoints, {0: 0}, tokens=self._tokens, **terms)
        self._cache.start(Lend(next(self._ids), self._stretches([key]), manifest))
        return manifest.write(()), time.perf_counter() - began

    def pull(self, ticket):
        """The seconds until the last byte was confirmed, without the wait for the next step."""
        began = time.perf_counter()
        claim = self._claims.join(ticket)
        joining_s = time.perf_counter() - began
        self._run(Load, [b"prompt"], claim.manifest)
        self._claims.leave(claim)
        with self._stepped:
            last = next(copy for copy in reversed(self._copies) if copy.operation == "hand_off")
        return joining_s + last.seconds

    def flood(self, is_on):
        """Keeps saves of new prompts queued, or drains them. Gives the bytes saved so far."""
        self._pending_saves = _PENDING_SAVES * is_on
        with self._stepped:
            self._stepped.wait_for(lambda: is_on or not self._saves)
            return sum(copy.nbytes for copy in self._copies if copy.operation == "save")
