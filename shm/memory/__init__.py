"""This process's shareable host memory: regions, and the pool that hands out their blocks."""
