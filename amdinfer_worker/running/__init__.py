"""Runs jobs on a worker, however they travelled: batching, placement and the check of outputs."""
