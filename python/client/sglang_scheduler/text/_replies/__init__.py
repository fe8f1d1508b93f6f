"""Reads chat replies: their formats, which are data, and the parser that interprets them."""
