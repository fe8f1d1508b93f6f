"""Reads the prompt files of `batch`, `diff` and `bench`. Start at file.py."""
