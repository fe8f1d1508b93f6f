"""A module for each topic. Every function named `check_*` is a check."""
