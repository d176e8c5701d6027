"""The Anthropic dialect. docs/anthropic-api.md is its manual."""
