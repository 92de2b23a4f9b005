"""GGUF, the format in which llama.cpp keeps a model's settings, tokenizer and weights."""
