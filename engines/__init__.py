"""Installs and runs real SGLang and vLLM on a plain CPU. See docs/guides/engines.md."""
