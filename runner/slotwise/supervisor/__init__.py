"""Starts runners and hides their crashes."""
