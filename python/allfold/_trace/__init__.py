"""Merges the trace files that ALLFOLD_TRACE leaves. docs/debugging.md is the manual."""
