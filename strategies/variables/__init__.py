"""Creating variables in a scope, and keeping them alike on all workers."""
