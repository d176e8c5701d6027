"""The OpenAI dialect. docs/openai-api.md is its manual."""
