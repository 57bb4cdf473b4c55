"""What a tensor is: its types, its declaration, and the check of a request against a model."""
