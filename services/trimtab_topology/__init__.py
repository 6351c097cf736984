"""Runs the descheduling strategies: publishes violations, and proposes the moves that resolve them."""
