"""What a model process sends back."""

import msgspec

from kvferry.cache.prefix import Reuse


class Answer(msgspec.Struct):
    text: str
    first_token_s: float
    first_logits: list[float]
    reuse: Reuse
