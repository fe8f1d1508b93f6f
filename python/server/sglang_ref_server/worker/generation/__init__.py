"""From a caller's parameters to an engine request, and from its updates to replies."""
