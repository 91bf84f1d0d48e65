"""What a kernel does, as values: symbolic indices and sizes, statements and programs."""
