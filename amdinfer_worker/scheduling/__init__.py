"""What Triton's schedulers leave to a backend: ragged batches, control inputs and state."""
