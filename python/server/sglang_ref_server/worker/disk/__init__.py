"""The prefix cache's tier on disk. Start at `tier.py`."""
