"""The running places that calls keep while nothing is computed for them."""

from .request import Claim


class Claims:
    """The claims that have places now. Those beyond the running places count as queued.

    They keep waiting samples from starting, but never stop a sample that has started.
    """

    def __init__(self) -> None:
        self.places = 0
        self.parked_jobs = self.parked_samples = 0  # The claims stand for these.
        self._parked_by_claim: dict[Claim, int] = {}

    def __contains__(self, claim: Claim) -> bool:
        return claim in self._parked_by_claim

    def keep(self, claim: Claim | None, parked_samples: int = 0) -> None:
        if claim is not None and not claim.has_ended:
            self._parked_by_claim[claim] = parked_samples
            self._count(claim, parked_samples, 1)

    def free(self, claim: Claim | None) -> None:
        """Take a claim's places. It may get some again."""
        if claim is not None and claim in self:
            self._count(claim, self._parked_by_claim.pop(claim), -1)

    def end(self, claim: Claim) -> None:
        self.free(claim)
        claim.has_ended = True

    def end_all(self) -> None:
        for claim in list(self._parked_by_claim):
            self.end(claim)

    def _count(self, claim: Claim, parked_samples: int, sign: int) -> None:
        self.places += sign * claim.places
        self.parked_jobs += sign * bool(parked_samples)
        self.parked_samples += sign * parked_samples
