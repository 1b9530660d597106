"""Fixed sets of simulations: the InftyDedup paper's, and the grid that evaluates the default policy."""
