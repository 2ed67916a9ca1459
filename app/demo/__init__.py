"""The demo, and the simulated shop that it, the tests and the benchmarks use."""
