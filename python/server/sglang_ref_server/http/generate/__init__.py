"""SGLang's own routes for inference: /generate, /encode and /classify."""
