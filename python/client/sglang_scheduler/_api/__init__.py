"""The public clients. Each method checks its arguments and hands the work to `_io`."""
