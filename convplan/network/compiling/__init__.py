"""Turns a schedule into a `NetworkImage`, and keeps images in the disk cache."""
