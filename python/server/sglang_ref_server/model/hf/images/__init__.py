"""Images for transformers models: one encoder, and a class for each family."""
