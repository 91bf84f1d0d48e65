"""What every front end shares: operators on a `Graph`, partitioning, and ranges of sizes."""
