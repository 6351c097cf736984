"""The one service that evicts, resizes or annotates a running pod."""
