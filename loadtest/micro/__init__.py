"""Timings of single parts, with no model."""
