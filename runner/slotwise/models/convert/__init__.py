"""From a Llama-architecture safetensors folder to a Q8_0 GGUF, without torch."""
