"""Races slotwise against llama-server and Ollama. docs/benchmarks.md has the method."""
