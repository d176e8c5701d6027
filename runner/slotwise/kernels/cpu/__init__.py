"""CPU kernels that take over the costly nodes of libllama's graph."""
