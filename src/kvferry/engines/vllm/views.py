"""The terms in which one layer's memory is described."""

from typing import Any, NamedTuple


class Layer(NamedTuple):
    """What a layer's module knows and its cache specification does not."""

    backend: str
    variant: str = ""  # whatever else decides the bytes of its pages
    head_replicas: int = 1  # the ranks that hold each KV head, or each group of a Mamba layer


class View(NamedTuple):
    """Tensors of one layer that are divided among the ranks in the same way."""

    tensors: list[Any]
    axes: str  # as for `paged_kv`, with the head second
    form: str
    replicas: int | None  # the ranks that hold each head; None if all do


def whole_pages(tensor: Any, form: str, replicas: int | None) -> View:
    """Each rank's page as one head, which fits only a rank that holds the same."""
    axes = "block head" + " dim" * (tensor.ndim - 1)
    return View([tensor.unsqueeze(1)], axes, f"whole pages of {form}", replicas)
