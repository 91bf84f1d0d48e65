"""Element types and memory layouts as values."""
