"""The models that were uploaded, shared safely between processes and machines: in a folder, or in an S3 bucket."""

from graphmill.errors import StoreError
from graphmill.store.records import NAME_PATTERN, Record, Version, check_name, unknown_model
from graphmill.store.store import Store
from graphmill.store.uploads import Blob, Upload, file_digest

__all__ = [
    "NAME_PATTERN",
    "Blob",
    "Record",
    "Store",
    "StoreError",
    "Upload",
    "Version",
    "check_name",
    "file_digest",
    "unknown_model",
]
