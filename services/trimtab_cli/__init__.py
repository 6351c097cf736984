"""The `trimtab` command: flags and output."""
