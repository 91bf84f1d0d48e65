"""Where data lies: devices, tensors, other libraries' arrays, conversion and scratch."""
