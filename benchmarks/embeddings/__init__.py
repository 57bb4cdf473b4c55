"""MiniLM on real sentences from 32 callers, beside sentence-transformers."""
