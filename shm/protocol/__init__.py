"""The bytes that a caller and a worker exchange."""
