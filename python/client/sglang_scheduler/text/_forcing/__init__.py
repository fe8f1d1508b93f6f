"""The constraints that force a reply to be tool calls."""
