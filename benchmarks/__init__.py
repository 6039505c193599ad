"""Benchmarks and fault runs. Each sets up its own servers on loopback, and stops by itself. See docs/benchmarks.md."""
