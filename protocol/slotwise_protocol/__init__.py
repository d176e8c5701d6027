"""The wire between a supervisor and a runner. docs/wire.md is its specification."""
