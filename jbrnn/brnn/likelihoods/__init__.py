"""How targets scatter about the network's outputs."""
