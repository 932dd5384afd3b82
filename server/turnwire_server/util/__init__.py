"""Small modules that know nothing of agents."""
