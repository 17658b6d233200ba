"""Whether a load over the network beats computing, by what each has lately taken in this engine."""

import statistics
from collections import Counter

_SAMPLES, _RETRY_EVERY = 3, 16
# A load leaves the model free for other work, so it is given up only for a clear gain.
_MARGIN, _MIN_GAIN_S = 1.25, 0.05

_Paces = dict[int, tuple[float, ...]]  # the latest seconds a token, by the count's power of two


class Payoff:
    """Threads may share it, at worst losing a sample. A store on a Unix socket always wins."""

    def __init__(self, store_address: str) -> None:
        self.is_in_doubt = not store_address.startswith("unix:")
        self._loads: _Paces = {}
        self._prefills: _Paces = {}
        self._doubted: Counter[int] = Counter()

    def note_load(self, tokens: int, seconds: float) -> None:
        _note(self._loads, tokens, seconds)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        _note(self._prefills, tokens, seconds)

    def is_worth_loading(self, tokens: int) -> bool:
        """Only loads of about that size count, as a short one is mostly round trips."""
        size = tokens.bit_length()
        loads = self._loads.get(size, ())
        if not self.is_in_doubt or len(loads) < _SAMPLES or not self._prefills:
            return True
        nearest = min([*self._prefills], key=lambda other: abs(other - size))
        prefill_s = tokens * statistics.median(self._prefills[nearest])
        if tokens * min(loads) < _MARGIN * prefill_s + _MIN_GAIN_S:
            return True
        self._doubted[size] += 1
        return not self._doubted[size] % _RETRY_EVERY  # the link may have recovered


def _note(paces: _Paces, tokens: int, seconds: float) -> None:
    if tokens > 0:
        size = tokens.bit_length()
        paces[size] = (*paces.get(size, ()), seconds / tokens)[-_SAMPLES:]
