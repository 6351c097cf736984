"""The data sources and output of `trimtab explain`."""
