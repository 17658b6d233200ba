"""Hand-offs that another connector of the engine carries out.

That connector does not check that both engines have the same weights. So the prefill engine adds a
fingerprint to its reply, and the decode engine saves the loaded KV only if its own is equal.
"""

from typing import Any

from blake3 import blake3

from kvferry.engines.vllm.lending import TICKET
from kvferry.engines.vllm.request_limits import select_limit_parameters
from kvferry.engines.vllm.tracking import Tracked

_FINGERPRINT = "kvferry_fingerprint"


def is_decode_request(request: Any) -> bool:
    """Return whether `request` waits for a hand-off and has no kvferry ticket."""
    params = request.kv_transfer_params or {}
    return bool(params.get("do_remote_prefill")) and TICKET not in params


def build_prefill_reply(tracked: Tracked) -> dict[str, Any] | None:
    """Return the parameters to add to the reply of a prefill request, or None for any other."""
    params = tracked.request.kv_transfer_params or {}
    if not params.get("do_remote_decode"):
        return None
    return {_FINGERPRINT: _compute_fingerprint(tracked)} | select_limit_parameters(params)


def has_matching_fingerprint(tracked: Tracked) -> bool:
    """Return whether the prefill engine had the same model, adapter and salt for this request."""
    fingerprint = tracked.request.kv_transfer_params.get(_FINGERPRINT)
    return fingerprint is not None and fingerprint == _compute_fingerprint(tracked)


def _compute_fingerprint(tracked: Tracked) -> str | None:
    chain = tracked.chain()
    return blake3(chain.key(1)).hexdigest(16) if chain and chain.tokens else None
