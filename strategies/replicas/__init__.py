"""Running a function on each replica."""
