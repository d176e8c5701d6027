"""Rows in and out, with their types. It knows no model and no job."""
