"""The messages and fields that SGLang's and vLLM's schemas have in common."""
