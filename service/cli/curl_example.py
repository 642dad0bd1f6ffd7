"""A shell command that calls a model with valid inputs."""

import json
import shlex

from engines.loading import filler
from engines.signature import Signature
from service.protocol import json_tensors

_MOST_VALUES_SPELT_OUT = 64
_REPEAT = (
    "import json, sys; "
    'print(json.dumps({"inputs": [dict(e, data=e["data"] * n) for e, n in json.loads(sys.argv[1])]}))'
)


def curl_example(url: str, name: str, signature: Signature, needs_key: bool) -> str:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    curl = ["curl", *(['-H "Authorization: Bearer $TRTSERVE_API_KEY"'] if needs_key else [])]
    curl.append(shlex.quote(f"{url}/v2/models/{name}/infer"))
    entries, counts = [], []
    for spec in signature.inputs:
        array = filler(spec, "min")
        entry = {"name": spec.name, "datatype": spec.datatype, "shape": array.shape}
        shown = array if array.size <= _MOST_VALUES_SPELT_OUT else array.reshape(-1)[:1]
        entries.append(entry | {"data": json.loads(json_tensors.encode(shown, spec.type))})
        counts.append(array.size // max(shown.size, 1))
    if max(counts, default=0) <= 1:
        return " ".join([*curl, "-d", shlex.quote(json.dumps({"inputs": entries}))])
    # Too many values for a command line, so Python repeats one.
    arguments = map(shlex.quote, (_REPEAT, json.dumps(list(zip(entries, counts, strict=True)))))
    return " ".join(["python3 -c", *arguments, "|", *curl, "-d @-"])
