"""The read-only web console and its JSON API."""
