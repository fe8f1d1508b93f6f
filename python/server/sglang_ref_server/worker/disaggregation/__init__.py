"""Prefill/decode disaggregation: moving a prompt's KV from one worker to another."""
