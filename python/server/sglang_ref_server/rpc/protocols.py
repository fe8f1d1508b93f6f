"""Picks the codec that --protocol names."""

from .service import Service
from .site import Site


def service_for(site: Site) -> Service:
    if site.deployment.config.protocol == "vllm":
        from .vllm import service
    else:
        from .sglang import service
    return service(site)
