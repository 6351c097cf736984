"""Evictions that restore topology spread constraints."""
