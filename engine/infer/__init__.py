"""From a loaded model and an input to a result."""
