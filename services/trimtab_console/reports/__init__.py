"""Reports built from the console's store."""
