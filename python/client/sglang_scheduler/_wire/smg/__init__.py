"""The protocols that descend from one schema: SGLang's scheduler service and smg's for vLLM."""
