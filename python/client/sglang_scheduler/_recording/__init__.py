"""Recorded gRPC traffic: its file format, and the proxy that records it."""
