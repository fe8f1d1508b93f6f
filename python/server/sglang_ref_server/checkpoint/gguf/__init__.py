"""GGUF files, presented to the rest of the server as a Hugging Face folder."""
