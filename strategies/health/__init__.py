"""Finding out why a job does not go on, and saying so."""
