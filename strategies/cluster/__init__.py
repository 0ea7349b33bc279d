"""Who the workers are, how they start, and what watches over them."""
