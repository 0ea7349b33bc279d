"""Runs a step that was written for one device on several replicas, with the same result."""
