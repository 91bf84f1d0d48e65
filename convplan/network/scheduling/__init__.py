"""Turns fused nodes into steps, with layouts and memory."""
