"""Run GGUF models for hundreds of requests at once."""
