"""Descheduling strategies, one package each."""
