"""One module per command. Each imports its slow dependencies lazily, so that `--help` stays fast."""
