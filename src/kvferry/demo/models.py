"""Loading a model that the user named on the command line."""

from importlib.util import find_spec
from typing import Any

from kvferry.errors import KVFerryError, SettingsError


def require_transformers() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise KVFerryError(
            'This command needs transformers. In the clone, run: pip install ".[transformers]"'
        )


def load_model(name: str, dtype: str = "float32", device: str = "cpu") -> Any:
    model = _load("AutoModelForCausalLM", name, dtype=dtype)
    try:
        return model.to(device.strip().lower())
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"Cannot use the device {device!r}: {cause}. Try cpu.") from None


def load_config(name: str) -> Any:
    return _load("AutoConfig", name)


def _load(auto_class: str, name: str, **options: Any) -> Any:
    require_transformers()
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # noqa: BLE001 - each file format has errors of its own
        cause = str(error).partition("\n")[0]
        raise KVFerryError(
            f"Cannot load {name!r}. Name a causal language model on the Hugging Face Hub, or its "
            f"folder. transformers says: {cause}"
        ) from None
