"""What decides an engine's KV values, in terms that do not depend on how it is sharded."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
import vllm
from blake3 import blake3
from vllm import envs
from vllm.lora.utils import get_adapter_absolute_path
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

from kvferry.cache.checkpoints import (
    FILE_FORMATS,
    model_folder,
    require_unchanged,
    weight_files,
)
from kvferry.cache.checkpoints import UnidentifiedError as UnidentifiedError
from kvferry.cache.digests import files_digest, get_file_digest
from kvferry.engines.vllm.numerics import get_numerics_overrides
from kvferry.kv.keys import field

_MODEL_FIELDS = (
    *("architecture", "code_revision", "convert_type", "disable_sliding_window", "dtype"),
    *("model_class_overrides", "model_impl", "quantization", "quantization_config"),
)
_MEDIA_FIELDS = (
    *("language_model_only", "mm_encoder_attn_dtype"),
    *("video_pruning_method", "video_pruning_rate"),
)
_PROCESSOR_CONFIG_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
# Files of the checkpoint that some models read themselves, without vLLM's model loader.
_MULTIMODAL_WEIGHT_PATTERNS = ("audio_tokenizer/*.*",)
_DRAFT_WEIGHT_PATTERNS = "mask_embedding.pt", "mtp.safetensors"


def identify(vllm_config: Any, modules: Sequence[Any] = ()) -> tuple[bytes, bytes]:
    """Return digests of the weights and of the configuration, a draft model's included.

    `modules` holds the loaded target model and then the draft model, if this rank has one. They
    name the weight files that the configuration does not. Raises UnidentifiedError.
    """
    _require_fixed_and_causal(vllm_config)
    speculation, load = vllm_config.speculative_config, vllm_config.load_config
    models = [(vllm_config.model_config, load)]
    draft = speculation and speculation.draft_model_config
    if draft and draft is not speculation.target_model_config:  # as it is for n-grams
        models.append((draft, speculation.draft_load_config or load))
    padded_modules = itertools.chain(modules, itertools.repeat(None))
    try:
        weights = [
            _compute_weights_digest(vllm_config, model, model_load, module)
            for (model, model_load), module in zip(models, padded_modules, strict=False)
        ]
        settings = [_settings(model) | _get_extra_settings(model) for model, _ in models]
    except (OSError, ValueError) as error:
        raise UnidentifiedError(f"the model's files cannot be read: {error}") from None
    releases = vllm.__version__.partition("+")[0], transformers.__version__
    method = speculation.method if len(models) > 1 else None
    facts: list[object] = [releases, method, settings]
    if overrides := get_numerics_overrides(vllm_config):
        facts.append(overrides)
    text = json.dumps(facts, sort_keys=True, default=repr)
    return blake3(b"".join(weights)).digest(), blake3(text.encode()).digest()


def adapter_folder(lora_path: str) -> Path:
    """Raises OSError."""
    folder = Path(get_adapter_absolute_path(lora_path))
    folder.stat()  # after a failed download, vLLM returns the name that it was given
    return folder


def adapter_digest(lora_request: Any, folder: Path) -> bytes:
    """Raises OSError."""
    files = files_digest({folder / "adapter_config.json", *folder.glob("adapter_model.*")})
    return blake3(files + bytes([lora_request.is_3d_lora_weight])).digest()


def _require_fixed_and_causal(vllm_config: Any) -> None:
    if vllm_config.weight_transfer_config or vllm_config.parallel_config.worker_extension_cls:
        raise UnidentifiedError(
            "weight transfer or a worker extension lets this engine's weights change while it runs"
        )
    if vllm_config.model_config.is_diffusion or vllm_config.cache_config.use_replayssm:
        raise UnidentifiedError("this model's blocks do not hold all that it needs to continue")


def _compute_weights_digest(vllm_config: Any, model: Any, load: Any, module: Any) -> bytes:
    """Return a digest of every file from which `module`, configured by `model`, took weights."""
    if load.load_format == "dummy":  # each rank fills its own tensors from one fixed seed
        parallel = vllm_config.parallel_config
        sharding = parallel.tensor_parallel_size, parallel.enable_expert_parallel
        return repr(("dummy", sharding, current_platform.get_device_name())).encode()
    if load.load_format not in FILE_FORMATS or model.model_weights:
        raise UnidentifiedError("the weights were not loaded from files that can be hashed")

    directory = _find_checkpoint(model.model, model.revision, load)
    files = _find_weight_files(directory, load, module)
    patterns = ["*.py"] if model.trust_remote_code else []
    if _accepts_media(model):
        patterns += _MULTIMODAL_WEIGHT_PATTERNS
    if model is not vllm_config.model_config:
        patterns += _DRAFT_WEIGHT_PATTERNS
    for pattern in patterns:
        files.update(directory.glob(pattern))
    digest = files_digest(files)
    started_ns = _get_start_time_ns(vllm_config)
    if Path(model.model).is_dir():  # a hub's snapshots are immutable
        config_files = _find_config_files(model, "config.json", *_PROCESSOR_CONFIG_FILES)
        require_unchanged([*files, *config_files], started_ns)

    for source in getattr(module, "secondary_weights", ()):
        directory = _find_checkpoint(source.model_or_path, source.revision, load)
        directory /= source.subfolder or ""
        files = _find_weight_files(directory, load, source)
        files.update(directory.glob("config.json"))  # a model builds its submodel from this file
        digest += field(source.prefix, files_digest(files))
        if Path(source.model_or_path).is_dir():
            require_unchanged(files, started_ns)
    return digest


def _find_checkpoint(name_or_path: str, revision: str | None, load: Any) -> Path:
    if envs.VLLM_USE_MODELSCOPE and not Path(name_or_path).is_dir():
        raise UnidentifiedError(
            f"{name_or_path} was downloaded from ModelScope. Serve it from its local directory"
        )
    return model_folder(name_or_path, revision, load.download_dir)


def _find_weight_files(directory: Path, load: Any, source: Any) -> set[Path]:
    """Return the files that vLLM's loader reads for `source`, a model or a secondary source."""
    for pattern in getattr(source, "allow_patterns_overrides", None) or ():
        if files := set(directory.glob(pattern)):
            return files
    return set(weight_files(directory, load.load_format))


def _find_config_files(model: Any, *names: str) -> list[Path]:
    """Return those of the checkpoint's files `names` that exist, without downloading any."""
    paths = (try_get_local_file(model.model, name, model.revision) for name in names)
    return [path for path in paths if isinstance(path, Path)]


def _get_start_time_ns(vllm_config: Any) -> int | None:
    """Return when the engine was configured, which was before it loaded any weights."""
    timestamp = vllm_config.instance_id.partition("_dp")[0]  # data-parallel engines add their rank
    return int(timestamp) if timestamp.isdigit() else None


def _accepts_media(model: Any) -> bool:
    return model.multimodal_config is not None and not model.multimodal_config.language_model_only


def _get_extra_settings(model: Any) -> dict[str, Any]:
    """Return the settings that only some models have. A plain text model has none."""
    settings: dict[str, Any] = {}
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    if path := overrides.get("quantization_config_file"):
        settings["quantization_config_file"] = get_file_digest(Path(path)).digest
    if not _accepts_media(model):
        return settings
    # A key covers the tensors that the processor returns, but the model can still rescale and
    # normalize them on the device, with parameters from these files.
    for path in _find_config_files(model, *_PROCESSOR_CONFIG_FILES):
        settings[path.name] = _without_origin(json.loads(path.read_bytes()))
    multimodal = model.multimodal_config
    settings["mm_device_do_normalize"] = multimodal.mm_device_do_normalize
    settings["mm_processor_kwargs"] = multimodal.mm_processor_kwargs or {}
    if path := multimodal.mm_encoder_fp8_scale_path:
        settings["mm_encoder_fp8_scales"] = get_file_digest(Path(path)).digest
    return settings


def _settings(model: Any) -> dict[str, Any]:
    settings = {name: getattr(model, name) for name in _MODEL_FIELDS}
    settings |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_FIELDS}
    # Building a model may change the live configuration, and differently from rank to rank.
    config = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    is_mistral = model.config_format == "mistral" or Path(model.model, "params.json").exists()
    if config is None or is_mistral or callable(model.hf_overrides):
        config = model.hf_config.to_dict()
    else:
        settings["overrides"] = model.hf_overrides
    settings["config"] = _without_origin(config)
    rope = repr(getattr(model.hf_text_config, "rope_parameters", ""))
    if "longrope" in rope or "dynamic" in rope:  # their frequencies depend on the length served
        settings["max_model_len"] = model.max_model_len
    return settings


def _without_origin(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    dropped = "_name_or_path", "transformers_version"
    return {str(key): _without_origin(each) for key, each in config.items() if key not in dropped}
