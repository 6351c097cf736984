"""Proposes a resize for each pod that deviates from its recommendation."""
