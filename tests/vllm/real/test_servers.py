"""SmolLM2 on real servers behind the real router, with nothing configured but the connector."""

import re

import numpy as np
import psutil
import pytest

import kvferry
from benchmarks.vllm_servers import Engine, kvferry_config, router, vllm_servers
from kvferry.bench.serving import serve
from kvferry.telemetry.requests import OUTCOMES
from tests.support.waiting import eventually
from tests.vllm.support.checkpoints import prompt_of
from tests.vllm.support.engines import TOLERANCE

# The servers run as users run them: with the scheduler and the worker in processes of their own.
AS_DEPLOYED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_LOG_STATS_INTERVAL": "1",
}


@pytest.mark.timeout(900)
def test_hand_off_offload_and_sharing_at_once(folder):
    ours = Engine(kvferry_config(), environment=AS_DEPLOYED)
    engines = {"plain": Engine(), "prefill": ours, "decode": ours}
    with (
        serve("--memory", "512MiB") as store,
        vllm_servers(engines, folder) as servers,
        router(servers["prefill"], servers["decode"], folder) as front,
    ):
        plain, prefill, decode = servers.values()

        def turn(prompt, max_tokens=4, **fields):
            """Returns the reply, and the tokens that each engine loaded for it."""
            before = [each.prompt_tokens("external_kv_transfer") for each in (prefill, decode)]
            reply, expected = (
                each.complete(prompt, max_tokens=max_tokens, logprobs=1, **fields)
                for each in (front, plain)
            )
            assert reply.tokens == expected.tokens
            assert np.abs(np.subtract(reply.logprobs, expected.logprobs)).max() < TOLERANCE
            after = [each.prompt_tokens("external_kv_transfer") for each in (prefill, decode)]
            return reply.tokens, np.subtract(after, before).tolist()

        text = prompt_of(245)
        tokens, loaded = turn(text, 16)
        assert loaded == [0, 244]
        # The reply filled the second block, which only the decode engine has computed.
        text += [*tokens, 7, 8, 9]
        assert turn(text, stream=True)[1] == [128, len(text) - 1 - 256]
        eventually(lambda: prefill.metric("vllm:kv_cache_usage_perc") == 0)

        tokens = {
            outcome: decode.metric("vllm:kvferry_prompt_tokens_total", outcome=outcome)
            for outcome in OUTCOMES
        }
        expected = {"engine": 256, "peer": 244 + len(text) - 1 - 256, "tail": 2}
        assert tokens == dict.fromkeys(OUTCOMES, 0) | expected
        assert prefill.metric("vllm:kvferry_prompt_tokens_total", outcome="memory") == 128
        assert decode.metric("vllm:kvferry_transfer_seconds_count") == 2
        moved = decode.metric("vllm:kvferry_copy_bytes_total", operation="hand_off", link="shm")
        assert decode.metric("vllm:kvferry_transferred_bytes_total") == moved > 0
        with kvferry.connect(store.addresses[0]) as client:
            eventually(lambda: client.status()["requests"]["requests"] == 4)

        # A request that the decode engine rejects frees its blocks long before its lease ends.
        params = prefill.complete(text, kv_transfer_params={"do_remote_decode": True})[2]
        with pytest.raises(RuntimeError, match="400"):
            decode.complete(text, max_tokens=10**6, kv_transfer_params=params)
        prefill.reset_prefix_cache()

        store.process.kill()
        assert turn(prompt_of(140, seed=1))[1] == [0, 139]
        assert "Going on without the store" in prefill.log.read_text()

        text = prompt_of(140, seed=2)
        params = prefill.complete(text, kv_transfer_params={"do_remote_decode": True})[2]
        for process in psutil.Process(prefill.process.pid).children(recursive=True):
            process.kill()
        reply = decode.complete(text, max_tokens=4, kv_transfer_params=params)
        assert reply.tokens == plain.complete(text, max_tokens=4).tokens
        assert decode.metric("vllm:kvferry_failed_hand_offs_total", reason="peer_unreachable") == 1
        line = r"KV Transfer metrics: Num successful transfers=\d+, Avg xfer .* Num failed recvs=1,"
        eventually(lambda: re.search(line, decode.log.read_text()))
