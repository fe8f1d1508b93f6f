"""vLLM calls this while it is half imported, so the platform itself is in another module."""


def register() -> str:
    return "cpu_platform.Platform"
