"""The `Graph` that users and front ends build, and its nodes."""
