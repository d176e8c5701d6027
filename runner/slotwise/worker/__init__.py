"""The runner process."""
