"""Nine published models, served from the hub, against the libraries that they were published for."""

import numpy as np
import pytest

from tests.references.calls import by_label, data_urls, embeddings, engine_of, post, tensor_outputs
from tests.references.texts import LONG, OTHER_LONG, TEXTS

pytestmark = pytest.mark.references

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LIMIT = 1e-5
"""For values up to about 1: scores and embeddings."""
TENSOR_LIMIT = 1e-4
"""For logits and hidden states, as a share of the largest value or of 1."""


@pytest.fixture
def server(serve, model):
    flags = ["--pooling", "cls"] if "dinov2" in model else []
    with serve(_name(model), f"hf://{model}", *flags) as running:
        yield running


@pytest.fixture
def check_tensor_route(server, model, library, compare):
    def check(kind, entries):
        inputs, expected = library("answers.tensors", kind, model, entries)
        found = tensor_outputs(server, _name(model), inputs)
        if kind == "embed":
            del expected["pooler_output"]  # sentence-transformers neither trains nor uses it.
        for name, values in expected.items():
            compare(model, name, found[name], values, TENSOR_LIMIT * np.abs(values).max(initial=1))
        engine = engine_of(server, _name(model))
        assert engine["batching"], engine
        assert engine["padding"] or kind.startswith("image"), engine["padding_reason"]

    return check


def _name(model):
    return model.partition("/")[2]


def _unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_text_embeddings(model, server, library, compare, check_tensor_route):
    compare(model, "embedding", embeddings(server, TEXTS), library("answers.embed", model, TEXTS), LIMIT)
    expected = library("answers.embed", model, TEXTS[:5], prompt="query: ")
    compare(model, "embedding", embeddings(server, TEXTS[:5], prompt="query: "), expected, LIMIT)
    check_tensor_route("embed", TEXTS[:3])


@pytest.mark.parametrize("model", [RERANKER])
def test_reranking(model, server, library, compare, check_tensor_route):
    def scores(query, documents, **options):
        results = post(server, "/v1/rerank", json={"query": query, "documents": documents, **options})[
            "results"
        ]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

    for query, documents in {
        "Is the film worth watching? 🎬": TEXTS,
        LONG: ["short", "", LONG, OTHER_LONG],
        OTHER_LONG: [LONG],
        "": TEXTS[:2],
    }.items():
        logits = library("answers.rerank", model, query, documents)
        compare(
            model,
            "raw score",
            scores(query, documents, raw_scores=True),
            logits,
            TENSOR_LIMIT * np.abs(logits).max(),
        )
        compare(model, "score", scores(query, documents), 1 / (1 + np.exp(-logits)), LIMIT)
    check_tensor_route("rerank", [(TEXTS[0], TEXTS[1]), (TEXTS[2], TEXTS[1])])


@pytest.mark.parametrize("model", ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"])
def test_text_classes(model, server, library, compare, check_tensor_route):
    labels, scores = by_label(
        each["labels"] for each in post(server, "/v1/classify", json={"input": TEXTS})["data"]
    )
    expected_labels, expected = by_label(library("answers.classify_texts", model, TEXTS))
    assert labels == expected_labels
    compare(model, "score", scores, expected, LIMIT)
    check_tensor_route("text-classification", TEXTS[:3])


@pytest.mark.parametrize("model", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classes(model, server, library, pictures, compare, check_tensor_route):
    sent, given = zip(*pictures.values(), strict=True)
    answer = post(server, "/v1/classify", files=[("image", file) for file in sent], data={"top_n": 1000})
    labels, scores = by_label(each["labels"] for each in answer["data"])
    expected_labels, expected = by_label(library("answers.classify_pictures", model, given))
    assert labels == expected_labels
    compare(model, "score", scores, expected, LIMIT)
    check_tensor_route("image-classification", given[:2])


@pytest.mark.parametrize("model", ["facebook/dinov2-small"])
def test_image_embeddings(model, server, library, pictures, compare, check_tensor_route):
    sent, given = zip(*pictures.values(), strict=True)
    expected = _unit(library("answers.embed_pictures", model, given))  # It has no modules.json.
    compare(model, "embedding", embeddings(server, data_urls(sent)), expected, LIMIT)
    check_tensor_route("image-feature-extraction", given[:2])


@pytest.mark.parametrize("model", [MINILM])
def test_the_clients_of_openai_and_langchain(model, server, library, compare):
    expected, url, name = library("answers.embed", model, TEXTS), server.url, _name(model)
    assert library("clients.openai_models", url) == [name]
    for options in ({}, {"encoding_format": "float"}):
        compare(
            model, "OpenAI", library("clients.openai_embed", url, name, TEXTS, **options), expected, LIMIT
        )
    found = library("clients.openai_embed", url, model, TEXTS[0], dimensions=64)
    compare(model, "OpenAI", found, _unit(expected[:1, :64]), LIMIT)
    documents, query = library("clients.langchain_embed", url, name, TEXTS)
    compare(model, "LangChain", [*documents, query], [*expected, expected[0]], LIMIT)
    for ids in ([[15339, 1917]], [15339, 1917]):  # As LangChain sends them by default.
        assert "check_embedding_ctx_length=False" in library("clients.openai_embed", url, name, ids)


@pytest.mark.parametrize("model", [RERANKER])
def test_the_clients_of_cohere(model, server, library, compare):
    query, documents = "Is the film worth watching?", TEXTS[:3]
    expected = 1 / (1 + np.exp(-library("answers.rerank", model, query, documents)))
    best = np.argsort(-expected)[:2].tolist()
    request = {"model": _name(model), "query": query, "top_n": 2}
    objects = [{"text": text} for text in documents]
    for version, more in (
        (2, {"documents": documents}),
        (1, {"documents": documents}),
        (1, {"documents": objects, "return_documents": True}),
    ):
        results = library("clients.cohere_rerank", server.url, version, **request, **more)
        assert [each["index"] for each in results] == best
        compare(model, "Cohere", [each["relevance_score"] for each in results], expected[best], LIMIT)
    assert [each["document"] for each in results] == [objects[index] for index in best]
