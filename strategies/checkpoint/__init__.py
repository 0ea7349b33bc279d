"""Writing files that several workers name."""
