"""Keeps a machine's devices busy: queues, resident models, batching, deadlines and failover."""
