"""Kernels of our own for the graphs that libllama builds. See docs/kernels.md."""
