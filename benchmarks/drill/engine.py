"""A lane that is an engine of one rank: it saves, loads, lends and pulls, as vLLM's does."""

import contextlib
import itertools
import math
import os
import select
import socket
import time
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

import kvferry
from benchmarks.drill.contents import kv_of, prompt_of, require
from benchmarks.drill.journal import FAILURE
from benchmarks.drill.lane import Lane
from benchmarks.drill.plan import ENGINES, LEASE_S
from benchmarks.drill.pool import Pool
from kvferry.cache.claims import Claim, Claims
from kvferry.cache.jobs import Lend, Load, Save
from kvferry.cache.manifest import Endpoint, new_manifest
from kvferry.cache.prefix import Stretch
from kvferry.cache.rank import RankCache
from kvferry.cache.sharing import SharedPrefixes
from kvferry.kv.keys import Chain, Identity
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape

_IDENTITY = Identity(weights=b"drill", config=b"", kv_dtype="uint64")
_CANCELLED_SHARE, _LONG_SHARE = 0.15, 0.03
_AUDIT_TOKENS = 64
_BUSY_STEP_S, _SLOW_STEP_S, _BUSY_FOR_S = 0.001, 0.02, 0.05


class Request(msgspec.Struct):
    conversation: int
    tokens: int
    cancel_after_s: float | None
    ticket: str = ""
    reader: str = ""  # without a ticket, the request asks for a hand-off to this role


@dataclass
class _Running:
    kind: str
    prompt: np.ndarray
    blocks: list[int]
    began: float
    cancel_at: float
    claim: Claim | None = None
    is_cancelled: bool = False


class EngineLane(Lane):
    def __init__(self, *arguments, store, store_name, cleanup):
        super().__init__(*arguments)
        self._link, self._store_name = self.name.partition(".")[2], store_name
        listen = self.plan.tcp(self.role) if self._link == "tcp" else self.plan.unix(self.name)
        self._agent = agent = cleanup.enter_context(kvferry.Agent(links=self._link, listen=listen))
        self._pool = Pool(self.role, agent.allocate if self._link == "shm" else np.empty)
        self._shape = Shape((Group(),), ((Part("kv", self._pool.pages.layout.shard),),))
        self._shared, self._claims = SharedPrefixes(store), Claims(agent)
        regions = [agent.register(self._pool.pages)]
        self._cache = RankCache(agent, regions, self._shape, 0, self._shared)
        cleanup.callback(self._cache.close)
        self._inbox = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._inbox.setblocking(False)
        self._inbox_of(self.role).unlink(missing_ok=True)
        self._inbox.bind(str(self._inbox_of(self.role)))
        self._running, self._job_ids, self._busy_until = {}, itertools.count(), 0.0
        self._success_counts = Counter()  # by kind of job

    def _inbox_of(self, role):
        return self.plan.path(f"{role}.{self._link}.inbox")

    def operate(self, dice, number):
        conversation = 2 * number - int(dice.expovariate(1 / 6))
        tokens = dice.randint(16, 1100 if dice.random() < _LONG_SHARE else 300)
        request = Request(conversation, tokens, _cancellation(dice))
        self.pause(0)
        dice.choice([self._save, self._load, self._lend])(request, dice)

    def check_work(self, rng):
        request = Request(rng.getrandbits(40), _AUDIT_TOKENS, None)
        self._save(request, rng)
        self.finish()
        load_count = self._success_counts["load"]
        self._load(request, rng)
        self.finish()
        if request.tokens < _AUDIT_TOKENS or self._success_counts["load"] == load_count:
            return f"a prompt that was saved to {self._store_name} cannot be loaded"
        for owner in ENGINES:
            if owner != self.role and not self._request_hand_off(owner, request):
                return f"a hand-off from {owner} fails"
        return None

    def _request_hand_off(self, owner, request):
        """Returns whether a pull from `owner` succeeds within a lease."""
        pull_count = self._success_counts["pull"]
        self._send_request(msgspec.structs.replace(request, reader=self.role), owner)
        deadline = time.monotonic() + LEASE_S
        while self._success_counts["pull"] == pull_count and time.monotonic() < deadline:
            self.pause(_SLOW_STEP_S)
        return self._success_counts["pull"] > pull_count

    def _save(self, request, _):
        request.tokens -= request.tokens % Group().row_tokens
        self._cache.start(Save(*self._prepare("save", request)))

    def _load(self, request, _):
        chain = Chain(_IDENTITY, prompt_of(request.conversation, request.tokens))
        request.tokens = self._shared.look_up(self._shape, chain, 0, request.tokens).tokens
        if request.tokens:
            self._cache.start(Load(*self._prepare("load", request)))
        else:
            self.note("load", self._store_name, "miss")

    def _lend(self, request, dice):
        self._start_lending(request)
        request.cancel_after_s = _cancellation(dice)
        self._send_request(request, dice.choice([role for role in ENGINES if role != self.role]))

    def _start_lending(self, request):
        job_id, stretches = self._prepare("lend", request)
        endpoints = (Endpoint(self._agent.addresses, self._agent.boot),)
        terms = {"secret": os.urandom(16), "model": bytes(16), "ttl_s": LEASE_S}
        manifest = new_manifest(
            self._shape,
            endpoints,
            {0: 0},
            key=stretches[0].keys[-1],
            tokens=request.tokens,
            **terms,
        )
        self._cache.start(Lend(job_id, stretches, manifest))
        request.ticket = manifest.write(self._agent.settings.tokens)

    def _send_request(self, request, role):
        with contextlib.suppress(OSError):  # the reader is dead or frozen, so the lease expires
            self._inbox.sendto(msgspec.json.encode(request), str(self._inbox_of(role)))

    def _receive_request(self):
        request = msgspec.json.decode(self._inbox.recv(1 << 16), type=Request)
        if request.ticket:
            self._pull(request)
        elif self._pool.has_room(request.tokens):
            self._start_lending(request)
            self._send_request(request, request.reader)

    def _pull(self, request):
        claim = self._claims.join(request.ticket)
        if not self._pool.has_room(request.tokens):
            self._claims.leave(claim)
            self.note("pull", self._link, "declined")
            return
        job_id, stretches = self._prepare("pull", request)
        self._running[job_id].claim = claim
        self._cache.start(Load(job_id, stretches, claim.manifest))

    def _prepare(self, kind, request):
        while not self._pool.has_room(request.tokens):
            self.pause(_SLOW_STEP_S)
        prompt = prompt_of(request.conversation, request.tokens)
        blocks = self._pool.take(request.tokens)
        if kind in ("save", "lend"):
            self._pool.write(blocks, kv_of(prompt))
        keys = Chain(_IDENTITY, prompt).keys(request.tokens)
        job_id, now = next(self._job_ids), time.monotonic()
        cancel_at = math.inf if request.cancel_after_s is None else now + request.cancel_after_s
        self._running[job_id] = _Running(kind, prompt, blocks, now, cancel_at)
        self._busy_until = now + _BUSY_FOR_S
        return job_id, [Stretch(0, 0, request.tokens, blocks, keys)]

    def pause(self, seconds):
        """One step of the scheduler."""
        self.require_running()
        if self._running:
            is_busy = time.monotonic() < self._busy_until
            seconds = min(seconds, _BUSY_STEP_S if is_busy else _SLOW_STEP_S)
        if select.select([self._inbox], [], [], seconds)[0]:
            self.guarded(self._receive_request)
        for job_id, job in self._running.items():
            self._supervise(job_id, job)
        for job_id, failure in self._cache.take_ended():
            self.guarded(self._end, self._running.pop(job_id), failure)
        self._agent.stats.clone_and_reset()
        for copy in self._cache.take_copies():
            if copy.operation == "hand_off" and copy.link != self._link:
                self.note(FAILURE, "error", f"a hand-off went by {copy.link}")

    def _supervise(self, job_id, job):
        if time.monotonic() > job.began + self.plan.options.patience:
            job.began = math.inf
            self.note(FAILURE, "hang", f"a {job.kind} has not ended")
        if time.monotonic() > job.cancel_at and not job.is_cancelled:
            job.is_cancelled = True
            self._cache.cancel(job_id)
            if job.kind == "save":  # the only job whose blocks may be reused before its end
                self._pool.give_back(job.blocks)
                job.blocks = []

    def _end(self, job, failure):
        try:
            if job.kind in ("load", "pull"):
                found, tokens = self._pool.read(job.blocks), len(job.prompt)
                excused = (0, self._pool.poison) if failure else ()
                what = f"a {job.kind} of {tokens} tokens that ended as {failure or 'ok'}"
                require(found[:tokens], what, kv_of(job.prompt), *excused)
                require(found[tokens:], f"the last block of {what}", 0, self._pool.poison)
        finally:
            self._pool.give_back(job.blocks)
            if job.claim:
                self._claims.leave(job.claim)
        if job.kind == "save":  # saves share one thread, so a queued one is not hung
            for queued_job in self._running.values():
                if queued_job.kind == "save":
                    queued_job.began = max(queued_job.began, time.monotonic())
        self._success_counts[job.kind] += not failure
        route = self._link if job.kind in ("lend", "pull") else self._store_name
        self.note(job.kind, route, "cancelled" if failure == "unused" else failure or "ok")

    def finish(self):
        while self._running:
            self.pause(_SLOW_STEP_S)


def _cancellation(dice):
    return dice.expovariate(1 / 0.003) if dice.random() < _CANCELLED_SHARE else None
