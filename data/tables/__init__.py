"""Captions, labels and predictions, read from their files into rows."""
