"""Prefill/decode disaggregation: moving a prompt's KV from one worker to another."""

from .roles import Handoff

__all__ = ["Handoff"]
