"""Load tests that use a server's public surfaces only. docs/load-tests.md is their manual."""
