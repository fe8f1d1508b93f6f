"""SGLang's HTTP API, whose messages are JSON."""
