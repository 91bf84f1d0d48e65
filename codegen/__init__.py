"""Program in, machine code out."""
