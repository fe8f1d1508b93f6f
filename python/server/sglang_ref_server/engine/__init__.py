"""Batching, paging and stopping, on plain integers. Knows no protocol and no torch."""
