"""A projection to many GPUs: what the real code queues on each rank, replayed in simulated time."""
