"""The tickets that a decode engine's requests arrived with: kept alive, then released."""

from collections.abc import Callable
from dataclasses import dataclass

from kvferry.cache.manifest import Manifest, read_manifest
from kvferry.transfer.agent import Agent

# Not for ever: two engines whose pools are lent to each other would never move again.
_LEASES_KEPT = 4


@dataclass(eq=False)
class Claim:
    """The samples of one prompt share a ticket. One loads it, and the others then hit locally."""

    manifest: Manifest
    releases: list[Callable[[], None]]  # empty once it is spent
    users: int = 0
    is_loading: bool = False

    def spend(self) -> None:
        self.is_loading = False
        while self.releases:
            self.releases.pop()()


class Claims:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._open: dict[Manifest, Claim] = {}

    def join(self, ticket: object) -> Claim:
        """Keeps the prefill engine's blocks leased while the request queues."""
        secrets = self._agent.settings.tokens
        manifest = read_manifest(ticket, secrets)
        if (claim := self._open.get(manifest)) is None:
            claim = Claim(manifest, [])
            try:
                for number in range(len(manifest.sources)):
                    ticket, limit_s = (
                        manifest.ticket(number, secrets),
                        _LEASES_KEPT * manifest.ttl_s,
                    )
                    claim.releases.append(self._agent.keep(ticket, limit_s))
            except BaseException:
                claim.spend()
                raise
            self._open[manifest] = claim
        claim.users += 1
        return claim

    def leave(self, claim: Claim) -> None:
        claim.users -= 1
        if not claim.users:
            del self._open[claim.manifest]
            claim.spend()
