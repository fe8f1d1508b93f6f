"""The torch back end. Nothing outside this package imports torch.

Start at `build`. It runs a checkpoint on our own forward pass (`llama`) if that has its
architecture, and otherwise on transformers (`hf`).
"""
