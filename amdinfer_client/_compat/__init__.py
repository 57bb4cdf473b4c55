"""amdinfer's requests, responses and tensors, and their translation to arrays by name."""
