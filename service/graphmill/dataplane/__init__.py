"""Evaluating and managing models, whatever carries the requests. Routes call `plane.DataPlane`, and get its errors."""
