"""What a worker tells about itself: its load, log, metrics and cache events."""
