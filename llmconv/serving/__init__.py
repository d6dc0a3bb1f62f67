"""Runs an artifact behind transformers' `forward` and `generate`, on any backend."""
