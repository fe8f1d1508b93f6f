"""Reads xgrammar's structural tags into trees. Start at `formats.py`."""
