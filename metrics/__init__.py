"""Caption scores, equal to pycocoevalcap's, and what to read beside them."""
