"""Running a plan: the `Layer` handle, compiled passes, binding and the caller's threads."""
