"""Finds out why a job does not go on, and stops it with that cause.

Read `monitor.py` first, which watches each exchange.
"""
