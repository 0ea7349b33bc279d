"""Who the workers are, and which devices each one uses."""
