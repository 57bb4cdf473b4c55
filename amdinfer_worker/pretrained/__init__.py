"""Serves a model that `amdinfer add` has exported from Hugging Face, with neither torch nor transformers."""
