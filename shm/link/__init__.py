"""The sockets between a caller and a worker: one that hands over regions, and lanes."""
