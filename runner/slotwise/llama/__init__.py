"""The only native code. It is loaded in the runner process alone."""
