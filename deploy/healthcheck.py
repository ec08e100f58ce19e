"""The image's health check: exit with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ["GRAPHMILL_PORT"])
if os.environ.get("GRAPHMILL_TLS_CERTIFICATE"):
    # The certificate is for the server's public name, not for loopback.
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=ssl._create_unverified_context())
else:
    connection = http.client.HTTPConnection("127.0.0.1", port)
try:
    connection.request("GET", "/v2/health/ready")
    sys.exit(connection.getresponse().status != 200)
except OSError as error:
    sys.exit(str(error))
