"""Load tests and races, on one harness. See docs/load-tests.md and docs/benchmarks.md."""
