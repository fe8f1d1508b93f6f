"""Models that run through transformers. Only this package imports it, and only when it is used."""
