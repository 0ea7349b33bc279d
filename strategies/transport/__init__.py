"""Moving bytes between workers, and the process group that owns the connections."""
