"""Dialogues whose tokens the worker keeps. The engine sees only whole prompts, and caches them."""
