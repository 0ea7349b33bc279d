"""From the replicas' gradients to the same update on each."""
