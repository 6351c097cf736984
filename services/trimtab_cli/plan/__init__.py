"""The inputs and output formats of `trimtab plan`."""
