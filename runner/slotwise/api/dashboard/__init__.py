"""A page that shows the pools, queues and batches as they are now."""
