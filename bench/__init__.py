"""Measurements, run as `python -m bench.NAME` from the clone."""
