"""What the benchmarks share: checked races, their tables and their plots."""
