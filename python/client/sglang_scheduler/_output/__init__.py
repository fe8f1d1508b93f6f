"""From a codec's updates to the deltas and results that a caller sees. Nothing here does I/O."""
