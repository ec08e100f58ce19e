"""Write openapi.json, beside this file, from the application."""

import json
from pathlib import Path

from graphmill.web.app import create_api

if __name__ == "__main__":
    Path(__file__).with_name("openapi.json").write_text(json.dumps(create_api().openapi(), indent=1) + "\n")
