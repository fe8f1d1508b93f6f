"""The gRPC ports of a worker."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Ports:
    """The ports that a worker got, which some replies report."""

    main: int
    bootstrap: int | None  # Only a prefill worker has this one.
