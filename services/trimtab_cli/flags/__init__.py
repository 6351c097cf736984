"""Groups of flags that several commands share, and their environment variables."""
