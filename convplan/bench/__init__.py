"""The benchmark behind `convplan bench`."""
