"""HTTP. `server` listens, `gateway` takes each request, and a route decodes it, calls the data plane and encodes."""
