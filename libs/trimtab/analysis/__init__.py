"""Offline analysis: cluster plans, outage simulation, sizing reports and backtests."""
