"""The direct solvers, which add up the products of the definition."""
