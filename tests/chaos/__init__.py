"""Seeded random programs with faults. `python -m chaos RUNS [FIRST_SEED [AT_ONCE]]` runs many."""
