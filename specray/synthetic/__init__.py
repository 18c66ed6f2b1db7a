"""Models with random weights, for the self-test, the benchmarks and the tests."""
