"""`--replay`: answers calls from a recording, with no worker. Start at `player.py`."""
