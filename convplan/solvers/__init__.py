"""The ways to compute a problem. Each solver declines, proposes knobs, estimates them and lowers them."""
