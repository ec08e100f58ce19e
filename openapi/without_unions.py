"""`without_unions.py openapi.json`: print the document in a form from which openapi-generator writes working code.

For a union, its Java does not compile, so a union becomes a value of any type. Its C# does not compile with a bound
beyond 64 signed bits, so such a bound is dropped.
"""

import json
import sys
from pathlib import Path


def simplified(schema):
    if len([choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]) > 1:
        return {key: schema[key] for key in ("description",) if key in schema}
    if isinstance(schema.get("maximum"), int) and schema["maximum"] >= 2**63:
        del schema["maximum"]
    return schema


if __name__ == "__main__":
    json.dump(json.loads(Path(sys.argv[1]).read_bytes(), object_hook=simplified), sys.stdout, indent=1)
