"""The totals that the console, the metrics and `trimtab report` share: those of now, and those of each day."""
