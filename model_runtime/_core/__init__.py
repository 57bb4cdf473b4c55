"""Model files, tensors and the caller's memory."""
