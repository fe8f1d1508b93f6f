"""What `sglang-scheduler check` runs. docs/conformance.md is its manual."""
