"""Keeps a machine's devices busy: queues, resident models, batching, deadlines and failover."""

from graphmill_engine.pool.devices import Device
from graphmill_engine.pool.jobs import Outcome
from graphmill_engine.pool.lanes import DeviceStatus
from graphmill_engine.pool.models import PooledModel
from graphmill_engine.pool.pool import Pool

__all__ = ["Device", "DeviceStatus", "Outcome", "Pool", "PooledModel"]
