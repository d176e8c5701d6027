"""Scheduling. Synchronous, with no clock, randomness or native code."""
