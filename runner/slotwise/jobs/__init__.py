"""Batch jobs: rows in, rows out."""
