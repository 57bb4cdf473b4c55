"""Turns descriptors and lanes into jobs, and their outcomes into replies."""
