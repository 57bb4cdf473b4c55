"""Hands shared arrays to other processes as the same pages."""
