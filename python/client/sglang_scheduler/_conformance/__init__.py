"""What `sglang-scheduler check` runs. docs/guides/conformance.md is its manual.

`runner` runs each function of `checks/` on a `Target`. The target speaks through one of the
`adapters/`, which alone know a protocol's messages.
"""
