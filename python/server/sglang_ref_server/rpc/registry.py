"""Picks the codecs that the flags name."""

from ..worker.worker import Site
from .service import Service


def services_for(site: Site) -> list[Service]:
    if site.deployment.config.protocol == "vllm":
        from .smg.vllm import service
    else:
        from .smg.sglang import service
    if not site.deployment.config.enable_admin:
        return [service(site)]
    from . import admin

    return [service(site), admin.service(site)]
