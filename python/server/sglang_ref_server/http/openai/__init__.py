"""SGLang's OpenAI-compatible routes, and the parsers behind its chats."""
