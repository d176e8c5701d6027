"""Races slotwise against its peers. docs/benchmarks.md has the method."""
