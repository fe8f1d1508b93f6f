"""Picks the codecs that the flags name."""

from .service import Service
from .site import Site


def services_for(site: Site) -> list[Service]:
    if site.deployment.config.protocol == "vllm":
        from .vllm import service
    else:
        from .sglang import service
    if not site.deployment.config.enable_admin:
        return [service(site)]
    from . import admin

    return [service(site), admin.service(site)]
