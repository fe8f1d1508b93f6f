"""The logic of each call, written once as routines that either kind of I/O can run."""
