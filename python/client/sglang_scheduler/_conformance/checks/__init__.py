"""The checks, in a module for each topic. Every function named `check_*` is a check.

A check knows no protocol. It sends a `Request`, judges the values of `replies.py`, and asks the
target's dialect wherever protocols differ by design.
"""
