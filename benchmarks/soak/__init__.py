"""Two servers under a long, hostile mix of traffic. docs/reliability.md says what it checks."""
