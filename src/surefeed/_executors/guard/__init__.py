"""The guard: it watches forked workers, and moves to fresh ones when a fault proves to be the fork's."""
