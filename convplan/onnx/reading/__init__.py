"""Loads and checks a model, and orders its nodes."""
