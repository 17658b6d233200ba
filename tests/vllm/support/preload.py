"""Imported once by the process that engines are forked from, which saves each of them 20 s."""

import vllm.v1.engine.llm_engine
import vllm.v1.executor.multiproc_executor
import vllm.v1.worker.cpu_worker  # noqa: F401

import kvferry.engines.vllm.scheduler
import kvferry.engines.vllm.worker
import kvferry.store.server  # noqa: F401
