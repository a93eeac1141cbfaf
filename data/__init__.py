"""Files in, tensors and text out."""
