"""What the PyTorch and TensorFlow workers share."""
