"""Keeps and counts the experts that a `Router` reports, for any back end. It imports no torch."""
