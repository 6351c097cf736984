"""Formatting of text output."""
