"""Simulates a sizing method's hourly requests on recorded usage, and scores them against that usage."""
