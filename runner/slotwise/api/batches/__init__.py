"""OpenAI's Files and Batch API, on the job engine. docs/batch-api.md is its manual."""
