"""`ModelRunner`, with its replicas, queues and batches."""
