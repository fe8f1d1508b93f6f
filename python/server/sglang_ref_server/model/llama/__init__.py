"""Our own forward pass, for Llama and the models that share its layout."""
