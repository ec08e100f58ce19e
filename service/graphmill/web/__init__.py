"""The ASGI application: guards, routes and the OpenAPI document."""
