"""`diff`: the same greedy requests to two workers, compared token by token."""
