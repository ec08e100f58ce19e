"""Print the OpenAPI document as the Python client's generator needs it, so that released calls keep their meaning.

That generator puts a class's required keys first. A reduction needs `op` but may lack `of`, which would turn
`Reduction(name, of, op)` into `Reduction(name, op, of)`. So `op` is optional here, and the server asks for it.
"""

import json
import sys
from pathlib import Path

document = json.loads(Path(sys.argv[1]).read_text())
document["components"]["schemas"]["Reduction"]["required"].remove("op")
json.dump(document, sys.stdout)
