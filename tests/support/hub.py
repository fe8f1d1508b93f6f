"""Trained models on the Hugging Face hub, and texts to give them."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

TEXTS = ["A fine day.", "What a dreadful film!", "Größe Δ " * 12, "The cat sat on the mat."]
