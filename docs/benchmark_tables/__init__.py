"""The pieces of docs/update_benchmarks.py."""
