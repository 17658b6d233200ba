"""The model as the cache sees it: what it is at this moment, and so its prompts' rows and keys."""

from typing import Any, NamedTuple

from kvferry.engines.transformers.batch import Row, read_rows
from kvferry.engines.transformers.fingerprint import Fingerprint, Fingerprinter
from kvferry.engines.transformers.probes import Probe
from kvferry.engines.transformers.support import language_model, takes_positions
from kvferry.engines.transformers.tensors import CacheShape
from kvferry.errors import LayoutError
from kvferry.kv.keys import Chain, Identity
from kvferry.telemetry.notices import Notices


class _Probed(NamedTuple):
    shape: CacheShape
    ignores_padding: bool
    needs_positions: bool


class CachedModel:
    """A model is probed the first time that it can be cached in each of its dtypes."""

    def __init__(self, model: Any, salt: str | bytes, is_bounded: bool, notices: Notices) -> None:
        self.outer, self.inner = model, language_model(model)
        self.is_bounded, self.has_changed = is_bounded, False
        self._salt, self._notices = salt, notices
        self._takes_positions = takes_positions(self.inner)
        self._image_token = getattr(self.inner.config, "image_token_id", None)
        self._fingerprinter = Fingerprinter(model, self.inner)
        self._first_fingerprint = self._fingerprinter.read()
        self._probed: dict[str, _Probed] = {}
        if self._first_fingerprint.obstacle:  # dropout or a hook could spoil the other probes
            Probe(model, self.inner).sample()
        else:
            self._probe(self._first_fingerprint)

    def fingerprint(self) -> Fingerprint:
        fingerprint = self._fingerprinter.read()
        self.has_changed |= fingerprint != self._first_fingerprint
        return fingerprint

    def shape(self, fingerprint: Fingerprint) -> CacheShape:
        return self._probe(fingerprint).shape

    def require_positions(self, fingerprint: Fingerprint, position_ids: Any) -> None:
        if fingerprint.obstacle or position_ids is not None:
            return
        if self._probe(fingerprint).needs_positions:
            raise LayoutError(
                "This model counts positions from 0 in every forward pass, even after a cache. "
                "Pass position_ids to load, and the rest of them to the model."
            )

    def rows(
        self, fingerprint: Fingerprint, input_ids: Any, attention_mask: Any, position_ids: Any
    ) -> list[Row]:
        """Each cut to the tokens that can be cached."""
        rows = read_rows(input_ids, attention_mask, position_ids if self._takes_positions else None)
        if fingerprint.obstacle:
            return rows
        rows = [row.before(self._image_token) for row in rows]
        if not (ignores_padding := self._probe(fingerprint).ignores_padding):
            rows = [Row(row.start, row.tokens[:0]) if row.start else row for row in rows]
        if any(row.start and not len(row.tokens) for row in rows):
            remedy = "This model's state depends on padding, so batch prompts of equal length."
            if not self._takes_positions:
                remedy = "This model takes no position_ids, so batch prompts of equal length."
            elif ignores_padding:
                remedy = "Give load, save and the model position_ids that skip the padding."
            self._notices.warn(f"Left-padded rows are not cached. {remedy}")
        return rows

    def chain(self, fingerprint: Fingerprint, row: Row) -> Chain:
        weights, config, dtypes, _ = fingerprint
        # All that follows a bounded replay is approximate, and not for an exact reader.
        group = "replayed" if self.is_bounded and self.shape(fingerprint).window else "all"
        identity = Identity(
            weights=weights, config=config, kv_dtype=dtypes, group=group, salt=self._salt
        )
        return Chain(identity, row.tokens)

    def _probe(self, fingerprint: Fingerprint) -> _Probed:
        if fingerprint.dtypes not in self._probed:
            probe = Probe(self.outer, self.inner)
            sample = probe.sample()
            shape = CacheShape(self.inner.config, sample, is_bounded=self.is_bounded)
            probe.check(shape, sample)
            self._probed[fingerprint.dtypes] = _Probed(
                shape,
                ignores_padding=not shape.state or probe.ignores_padding(),
                needs_positions=probe.needs_positions(shape, sample),
            )
        return self._probed[fingerprint.dtypes]
