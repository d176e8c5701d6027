"""From a folder of safetensors to a GGUF, without torch. `families` lists what converts."""
