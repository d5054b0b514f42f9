"""Benchmarks. Each figure is a ratio within one run."""
