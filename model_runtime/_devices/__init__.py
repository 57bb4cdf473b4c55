"""Finds and leases devices, and runs one model on one of them."""
