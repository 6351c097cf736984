"""Turns usage and OOM kills into recommendations."""
