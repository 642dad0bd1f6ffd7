"""Calls a server with the stock clients."""

import cohere
import openai
from langchain_openai import OpenAIEmbeddings


def openai_embed(url, model, texts, **options):
    """Returns the embeddings, or the text of the error that the client raises."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    try:
        return [each.embedding for each in client.embeddings.create(model=model, input=texts, **options).data]
    except openai.BadRequestError as error:
        return str(error)


def openai_models(url):
    return [each.id for each in openai.OpenAI(base_url=f"{url}/v1", api_key="none").models.list()]


def langchain_embed(url, model, texts):
    """Returns the embeddings of the documents, and that of the first as a query."""
    client = OpenAIEmbeddings(
        model=model, base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    return client.embed_documents(texts), client.embed_query(texts[0])


def cohere_rerank(url, version, **request):
    client = {1: cohere.Client, 2: cohere.ClientV2}[version](api_key="none", base_url=url)
    return [each.dict() for each in client.rerank(**request).results]
