"""What `trimtab recommend` reads and prints."""
