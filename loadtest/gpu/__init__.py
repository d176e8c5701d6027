"""Checks and times slotwise on a machine with a GPU. See docs/load-tests.md."""
