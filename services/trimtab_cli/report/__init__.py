"""The output of `trimtab report`."""
