"""Output formats of `trimtab replay`."""
