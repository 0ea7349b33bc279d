"""Reduce, gather and broadcast, written once for all transports."""
