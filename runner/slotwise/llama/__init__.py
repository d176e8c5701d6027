"""The libllama backend, which is the only native code. It is loaded in the runner process alone."""
