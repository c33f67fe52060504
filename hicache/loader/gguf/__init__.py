"""GGUF files, which hold the config, the tokenizer and the weights."""
