"""Parsing of usage samples from CSV files."""
