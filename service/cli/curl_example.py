"""Writes a shell command that calls a model with valid inputs."""

import json
import shlex

from engines.signature import Signature
from service.handlers.tasks import ROUTE_BY_KIND
from service.http.codec.example import example_input
from service.lifecycle.loaded import LoadedVersion

_REPEAT = (
    "import json, sys; "
    'print(json.dumps({"inputs": [dict(e, data=e["data"] * n) for e, n in json.loads(sys.argv[1])]}))'
)


def curl_example(url: str, loaded: LoadedVersion, needs_key: bool) -> str:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    curl = ["curl", *(['-H "Authorization: Bearer $TRTSERVE_API_KEY"'] if needs_key else [])]
    name, task = loaded.record.name, loaded.served.task
    if task is None:
        return _tensor_example([*curl, shlex.quote(f"{url}/v2/models/{name}/infer")], loaded.signature)
    curl.append(shlex.quote(url + ROUTE_BY_KIND[task.spec.kind]))
    if task.spec.image:
        return " ".join([*curl, "-F", shlex.quote(f"model={name}"), "-F image=@picture.jpg"])
    body: dict[str, object] = {"model": name, "input": ["What a fine day!"]}
    if task.spec.kind == "rerank":
        body = {"model": name, "query": "Is it raining?", "documents": ["I like cats.", "It rained all day."]}
    return " ".join([*curl, "-d", shlex.quote(json.dumps(body))])


def _tensor_example(curl: list[str], signature: Signature) -> str:
    examples = list(map(example_input, signature.inputs))
    if all(repeat == 1 for _, repeat in examples):
        return " ".join([*curl, "-d", shlex.quote(json.dumps({"inputs": [entry for entry, _ in examples]}))])
    # Too many values for a command line, so Python repeats one.
    arguments = map(shlex.quote, (_REPEAT, json.dumps(examples)))
    return " ".join(["python3 -c", *arguments, "|", *curl, "-d @-"])
