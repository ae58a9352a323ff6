"""Benchmarks of recurra beside its peers; `python -m benchmarks --help` lists them."""
