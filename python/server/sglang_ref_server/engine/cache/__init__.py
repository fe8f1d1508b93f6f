"""The KV cache's bookkeeping: who owns each page, and which prefixes can be reused."""
