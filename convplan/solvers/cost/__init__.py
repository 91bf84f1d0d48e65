"""What a plan is expected to cost."""
