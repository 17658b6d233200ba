"""What decides an SGLang server's KV values. Its own keys hold only tokens, salts and media."""

import functools
import json
import os
import re
import threading
from pathlib import Path
from typing import Any

import sglang
from blake3 import blake3
from sglang.srt.runtime_context import get_context

from kvferry.cache.checkpoints import (
    FILE_FORMATS,
    UnidentifiedError,
    model_folder,
    require_unchanged,
    weight_files,
)
from kvferry.cache.digests import files_digest

_ARGUMENTS = (
    *("context_length", "dtype", "is_embedding", "json_model_override_args", "model_impl"),
    *("model_config_parser", "training_free_loop", "inkling2_loop_num_passes"),
    *("inkling2_loop_share_cache", "quantization", "modelopt_quant", "quantize_and_serve"),
    *("kv_cache_dtype", "indexer_kv_cache_dtype", "qsa_indexer_dtype", "speculative_algorithm"),
    *("speculative_draft_kv_cache_dtype", "speculative_draft_model_quantization"),
    *("enable_decoder_swa_bounded_replay", "enable_encoder_swa_bounded_replay"),
    *("enable_flashindexer", "enable_quant_communications", "lora_target_modules"),
    "prefill_kv_cache_dequant_dtype",
    # Kernels may arrange a page in their own way, and the host pool copies it as it is.
    *("device", "attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("linear_attn_backend", "linear_attn_prefill_backend", "linear_attn_decode_backend"),
)
_OTHER_SOURCES = (
    *("checkpoint_engine_wait_weights_before_ready", "decrypted_config_file"),
    *("decrypted_draft_config_file", "modelopt_checkpoint_restore_path"),
    *("forward_hooks", "kt_weight_path"),
)
_CONFIG_FILES = "config.json", "params.json", "hf_quant_config.json", "quantize_config.json"
_WRITERS = (
    *("begin_weight_update", "load_weights_from_distributed", "update_weights_from_disk"),
    *("update_weights_from_ipc", "update_weights_from_tensor"),
)

weights_changed = threading.Event()  # it outlives a backend, which may be attached again


def run_id() -> str:
    """The same for the ranks of one server on one host."""
    return os.environ.get("SGLANG_RUN_ID") or _ID_OF_THIS_PROCESS


_ID_OF_THIS_PROCESS = os.urandom(16).hex()


def identify(model_name: str | None) -> bytes:
    """Raises UnidentifiedError."""
    context = get_context()
    if not context.is_config_namespace_published("model"):  # a tool, with no server and no weights
        return _digest(["tool", model_name])
    _watch_weights()
    argument = context.config_leaf
    for name in filter(argument, _OTHER_SOURCES):
        raise UnidentifiedError(f"--{name.replace('_', '-')} takes the model from another source")
    if argument("weight_cache_mode") == "client":  # it knows files only by name and size
        raise UnidentifiedError("the weights come from a daemon, which may hold older ones")
    try:
        files = _checkpoints(argument), _extra_files(argument)
    except (OSError, ValueError) as error:
        raise UnidentifiedError(f"the model's files cannot be read: {error}") from None
    # Weights may have changed unseen before a late attach, or be discarded to save memory.
    was_watched = argument("hicache_storage_backend") == "dynamic"  # set after a late attach
    owner = None if was_watched and not argument("enable_memory_saver") else run_id()
    values = map(argument, _ARGUMENTS)
    settings = [sorted(value) if isinstance(value, set) else value for value in values]
    # The name is the served one, which says nothing, and then the KV dtype that "auto" came to.
    kv_dtype = (model_name or "").rpartition("dtype_")[2]
    return _digest([sglang.__version__, files, settings, kv_dtype, owner])


def scope_of(identity: bytes, facts: object) -> str:
    """What goes before SGLang's name for a page, to make a key."""
    return _digest([identity.hex(), facts])[:16].hex()


def _digest(facts: object) -> bytes:
    return blake3(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()


def _checkpoints(argument: Any) -> list[str]:
    models = [(argument("model_path"), argument("revision"), argument("load_format"))]
    if draft := argument("speculative_draft_model_path"):
        load_format = argument("speculative_draft_load_format") or argument("load_format")
        models.append((draft, argument("speculative_draft_model_revision"), load_format))
    digests = []
    for model, revision, load_format in models:
        if load_format == "gguf" and Path(model).is_file():
            digests.append(_loaded_digest([Path(model)]))
            continue
        if load_format not in FILE_FORMATS:
            raise UnidentifiedError("the weights were not loaded from files that can be hashed")
        folder = model_folder(model, revision, argument("download_dir"))
        # Unlike vLLM, SGLang reads consolidated files only when it is told to.
        files = weight_files(folder, "hf" if load_format == "auto" else load_format)
        files += [folder / name for name in _CONFIG_FILES if (folder / name).exists()]
        files += folder.glob("*.py") if argument("trust_remote_code") else []
        # Some models also load a draft's or an encoder's weights, which no index lists.
        unlisted = [[path] for path in sorted(folder.glob("*/*.safetensors"))]
        files = list({*files, *folder.glob("mtp.safetensors")})
        digests += [
            _loaded_digest(each, is_local=Path(model).is_dir()) for each in (files, *unlisted)
        ]
    return digests


def _extra_files(argument: Any) -> dict[str, str]:
    """KV scales, and the adapters named at launch, whose ids follow only from name and path."""
    found = {}
    if scales := argument("quantization_param_path"):
        found["scales"] = _loaded_digest([Path(scales)])
    adapters = {f"lora {each.lora_name}": each.lora_path for each in argument("lora_paths") or ()}
    for name, path in (adapters | {"uno": argument("uno_lora_path")}).items():
        if path:
            folder = model_folder(path, None, None)
            files = {folder / "adapter_config.json", *weight_files(folder, "hf")}
            found[name] = _loaded_digest(list(files), is_local=Path(path).is_dir())
    return found


def _loaded_digest(files: list[Path], *, is_local: bool = True) -> str:
    digest = files_digest(files).hex()
    if is_local and (started := re.match(r"sglang-run-([\d.]+)-", run_id())):
        require_unchanged(files, int(float(started[1]) * 1e9))
    return digest


@functools.cache
def _watch_weights() -> None:
    """SGLang does not tell a backend of an update, so this watches each way to make one."""
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    def noting(write: Any) -> Any:
        @functools.wraps(write)
        def note_and_write(*args: Any, **kwargs: Any) -> Any:
            weights_changed.set()
            return write(*args, **kwargs)

        return note_and_write

    for method in _WRITERS:
        setattr(WeightUpdater, method, noting(getattr(WeightUpdater, method)))
