"""vLLM-Omni's connector interface, translated to a mailbox for each pair of stages."""

import contextlib
import functools
import logging
import os
import re
import sys
import threading
import time
from typing import Any

from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector

from kvferry.cache.mailbox import Mailbox, budget_of
from kvferry.engines.omni import codec
from kvferry.errors import ClosedError, KVFerryError, SettingsError
from kvferry.memory.arena import HUGE_PAGE_BYTES
from kvferry.settings import Settings, find_similar_name, load_settings
from kvferry.telemetry.notices import Notices
from kvferry.telemetry.steps import StepStats

_SETTINGS = "memory", "namespace", "timeout_s", "ttl_s"
_CHUNK_KEY = re.compile(r"(.*)_(\d+)_\d+", re.DOTALL)  # request, sending stage, chunk number
_KV_KEY = re.compile(r"omni_\d+_to_\d+_kv_cache_(.*)", re.DOTALL)
_ADAPTER_MODULE = "vllm_omni.distributed.omni_connectors.transfer_adapter.chunk_transfer_adapter"

logger = logging.getLogger(__name__)


class KVFerryConnector(SharedMemoryConnector):
    """No method raises a cache error: a put reports failure, and a get finds nothing.

    It uses nothing of its base, but vLLM-Omni cleans up after an abort only for that class.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._mailboxes: dict[tuple[int, str, str], Mailbox] = {}  # by process and stages
        self._opening, self._is_closed = threading.RLock(), False
        self.config = config  # models read their own settings from it
        self.stage_id = config.get("stage_id", -1)
        self._settings = _settings_from(config)
        budget_of(self._settings)
        stage = int(self.stage_id)
        self._steps = StepStats(f"stage{stage}" if stage >= 0 else "orchestrator")
        self._notices = Notices(logger)
        self._counts = dict.fromkeys(("puts", "gets", "failed_puts", "bytes_transferred"), 0)
        if stage > 0:  # so that what the stage before sends outlives it
            with contextlib.suppress(KVFerryError):
                self._mailbox(stage - 1, stage)
            _drop_chunks_of_aborted_requests()

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any] | None]:
        began = time.perf_counter()
        try:
            request = _request_of(put_key, from_stage) or put_key
            mailbox = self._mailbox(from_stage, to_stage)
            size = mailbox.put(put_key, request, *codec.encode(data))
        except Exception as error:  # noqa: BLE001 - encoding runs the payload's own code
            self._notices.warn(f"A chunk was not sent. {error}", logging.ERROR)
            self._counts["failed_puts"] += 1
            return False, 0, None
        if mailbox.expired_chunks:
            self._notices.warn(
                f"Chunks for stage {to_stage} expired unread. Check that it runs, and that every "
                "edge names the same connector. If it is only slow, raise `ttl_s`."
            )
        self._counts["puts"] += 1
        self._counts["bytes_transferred"] += size
        self._steps.add("chunk.put_ms", (time.perf_counter() - began) * 1e3)
        return True, size, {"size": size}

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Any = None
    ) -> tuple[Any, int] | None:
        return self._get(from_stage, to_stage, get_key, None)

    def get_with_deadline(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Any = None, *, deadline: float
    ) -> tuple[Any, int] | None:
        if (now := time.monotonic()) >= deadline:
            return None
        by_ns = int(min(deadline, now + self._settings.timeout_s) * 1e9)
        return self._get(from_stage, to_stage, get_key, by_ns)

    def waited_ms(self, from_stage: str, to_stage: str, key: str) -> float | None:
        """How long the chunk has lain unread. None if there is no such chunk."""
        with contextlib.suppress(KVFerryError):
            return self._mailbox(from_stage, to_stage).waited_ms(key)
        return None

    def cleanup(self, request_id: str) -> None:
        """Drops one chunk, given its key, or all of a request's, given its id."""
        for (sender, _), mailbox in self._open_mailboxes().items():
            # A chunk's key must not be taken for the id of some other request.
            is_key = _request_of(request_id, sender) is not None
            with contextlib.suppress(KVFerryError):  # then they expire
                mailbox.discard(request_id, None if is_key else request_id)

    def drop_incoming(self, request_id: str) -> None:
        with contextlib.suppress(KVFerryError):  # then they expire
            stage = int(self.stage_id)
            self._mailbox(stage - 1, stage).discard(request_id, request_id)

    def reap_consumed(self) -> None:
        """The reader has already freed them."""

    def health(self) -> dict[str, Any]:
        status, edges = "closed" if self._is_closed else "healthy", {}
        for (sender, receiver), mailbox in self._open_mailboxes().items():
            try:
                edges[f"{sender}->{receiver}"] = mailbox.status()
            except KVFerryError:
                status = "unhealthy"
        return {"status": status, **self._counts, "edges": edges}

    def close(self) -> None:
        with self._opening:
            self._is_closed, mailboxes, self._mailboxes = True, self._mailboxes, {}
        for mailbox in mailboxes.values():
            mailbox.close()

    def _get(
        self, sender: str, receiver: str, key: str, by_ns: int | None
    ) -> tuple[Any, int] | None:
        began = time.perf_counter()
        try:
            if (chunk := self._mailbox(sender, receiver).take(key, by_ns)) is None:
                return None
            value = codec.decode(chunk)
        except ClosedError:  # their polling thread may outlast the connector
            return None
        except Exception as error:  # noqa: BLE001 - decoding builds vLLM's objects
            self._notices.warn(f"A chunk was not received. {error}", logging.ERROR)
            return None
        self._counts["gets"] += 1
        self._steps.add("chunk.wait_ms", chunk.waited_ms)
        self._steps.add("chunk.get_ms", (time.perf_counter() - began) * 1e3)
        return value, len(chunk.data)

    def _mailbox(self, sender: object, receiver: object) -> Mailbox:
        edge = os.getpid(), str(sender), str(receiver)
        if mailbox := self._mailboxes.get(edge):
            return mailbox
        with self._opening:
            if self._is_closed:
                raise ClosedError("The connector is closed.")
            if edge not in self._mailboxes:
                name = f"the edge from stage {sender} to stage {receiver}"
                self._mailboxes[edge] = Mailbox(name, self._settings)
                self._warn_if_budget_differs(name, self._mailboxes[edge].budget_bytes)
            return self._mailboxes[edge]

    def _warn_if_budget_differs(self, edge_name: str, budget_bytes: int) -> None:
        """Log an ignored `memory`. An edge may open at run time, so this cannot raise."""
        requested_bytes = self._settings.memory  # an arena rounds it up to whole pages
        if requested_bytes and abs(requested_bytes - budget_bytes) >= HUGE_PAGE_BYTES:
            self._notices.warn(
                f"memory={requested_bytes} is not applied: another process gave {edge_name} "
                f"{budget_bytes} bytes. Restart all of its stages, or set another namespace."
            )

    def _open_mailboxes(self) -> dict[tuple[str, str], Mailbox]:
        return {edge[1:]: mailbox for edge, mailbox in self._mailboxes.copy().items()}


@functools.cache
def _drop_chunks_of_aborted_requests() -> None:
    """vLLM-Omni drops them only on the sender's side, and only before its last chunk."""
    adapter_class = getattr(sys.modules.get(_ADAPTER_MODULE), "OmniChunkTransferAdapter", None)
    if adapter_class is None:
        return
    finish = adapter_class.finish_requests

    @functools.wraps(finish)
    def finish_and_drop(
        adapter: Any, request_ids: Any, finished_status: Any, requests: Any = None
    ) -> Any:
        connector, known = adapter.connector, requests or {}
        if request_ids is None:
            request_ids = known
        ids = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        if isinstance(connector, KVFerryConnector) and int(connector.stage_id) > 0:
            for request in filter(None, map(known.get, ids)):
                connector.drop_incoming(
                    getattr(request, "external_req_id", "") or request.request_id
                )
        return finish(adapter, ids, finished_status, requests)

    adapter_class.finish_requests = finish_and_drop


def _request_of(key: str, sender: object) -> str | None:
    if match := _KV_KEY.fullmatch(key):
        return match[1]
    match = _CHUNK_KEY.fullmatch(key)
    return match[1] if match and match[2] == str(sender) else None


def _settings_from(config: dict[str, Any]) -> Settings:
    """The table also holds the model's settings, so only a near miss can be called a mistake."""
    for name in config.keys() - _SETTINGS:
        if name in Settings.__struct_fields__:
            raise SettingsError(
                f"{name} has no effect on the vLLM-Omni connector, which takes only "
                f"{', '.join(_SETTINGS)}. Remove it."
            )
        similar_name = find_similar_name(str(name), _SETTINGS)
        if similar_name:
            raise SettingsError(f"Unknown setting {name!r}. Did you mean {similar_name!r}?")
    return load_settings({name: config.get(name) for name in _SETTINGS})
