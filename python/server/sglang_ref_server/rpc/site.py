"""All that a codec serves."""

from dataclasses import dataclass

from ..deployment import Deployment
from .handoff import Handoff
from .worker import Worker


@dataclass(frozen=True, slots=True)
class Site:
    worker: Worker
    deployment: Deployment
    handoff: Handoff
    port: int
