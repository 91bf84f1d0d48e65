"""The disk cache of compiled code, and the helper processes that fill it."""
