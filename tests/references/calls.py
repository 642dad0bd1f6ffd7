"""Requests to the text, image and tensor routes, with their answers as arrays."""

import base64

import numpy as np


def post(server, path, **request):
    response = server.http.post(path, **request)
    assert response.status_code == 200, response.text
    return response.json()


def embeddings(server, entries, **options):
    return [
        each["embedding"]
        for each in post(server, "/v1/embeddings", json={"input": entries, **options})["data"]
    ]


def data_urls(files):
    return [f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}" for file in files]


def by_label(rows):
    """Returns each row's scores in the order of the labels. ImageNet has two classes each of "crane" and "maillot"."""
    ordered = [sorted((each["label"], each["score"]) for each in row) for row in rows]
    return [[label for label, _ in row] for row in ordered], [[score for _, score in row] for row in ordered]


def tensor_outputs(server, name, inputs):
    takes = {each["name"] for each in server.http.get(f"/v2/models/{name}").json()["inputs"]}
    assert takes == inputs.keys()
    response = server.infer(name, **inputs)
    assert response.status_code == 200, response.text
    return {each["name"]: np.reshape(each["data"], each["shape"]) for each in response.json()["outputs"]}


def engine_of(server, name):
    serving = server.admin.get(f"/models/{name}").json()["serving"]
    return server.status(name, serving)["engine"]
