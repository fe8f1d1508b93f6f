"""The fields that both of vLLM's protocols hand to the same engine, and so read alike."""
