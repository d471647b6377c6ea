"""Benchmarks with a command line of their own."""
