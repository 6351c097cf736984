"""Size-limited readers for the input files of the command line."""
