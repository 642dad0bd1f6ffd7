"""Reads the bodies of the text and image routes: OpenAI's, Cohere's and text-embeddings-inference's."""

import difflib
import json
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from engines.tasks.text import MAX_TEXTS, TextOptions, wrong_count
from service.errors import RequestError, TooLargeError

_Count: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 30)]
_Entries: TypeAlias = Annotated[
    Any,
    Meta(extra_json_schema={"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}),
]

_MAX_SEPARATORS = 2_000_000
"""Commas and opening brackets, in strings too. More would take the parser long, and much memory."""
_WORDS = ("encoding_format", "truncation_direction", "modality")
"""The fields whose values are read in any letter case."""
_NOT_GIVEN = {"model": "default/not-specified", "dimensions": 0}
"""What Infinity's client sends for a field that its caller left out."""
_TOKEN_ARRAYS = (
    "`{field}` holds token ids, which are refused, since another tokenizer's would give a wrong answer with no "
    "error. Send text: with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False. The model's own "
    "ids go to its tensor route, /v2/models/NAME/infer"
)


class TextBody(Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields that every route takes."""

    model: str | None = None
    truncate: bool = True
    truncation_direction: Literal["left", "right"] | None = None
    prompt: str | None = None
    prompt_name: str | None = None

    def text_options(self, max_document_tokens: int | None = None) -> TextOptions:
        return TextOptions(
            self.prompt, self.prompt_name, self.truncate, self.truncation_direction, max_document_tokens
        )


class EmbeddingsBody(TextBody, kw_only=True):
    input: _Entries
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
    user: str | None = None
    modality: Literal["text", "image"] | None = None
    """Infinity's clients send this."""


class EmbedBody(TextBody, kw_only=True):
    inputs: _Entries
    normalize: bool | None = None
    dimensions: _Count | None = None


class RerankBody(TextBody, kw_only=True):
    query: str
    documents: list[Any]
    top_n: _Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: _Count | None = None
    raw_scores: bool = False
    rank_fields: tuple[Literal["text"]] = ("text",)
    priority: int | None = None


class RerankTextsBody(TextBody, kw_only=True):
    query: str
    texts: list[Any]
    top_n: _Count | None = None
    raw_scores: bool = False
    return_text: bool = False


class ClassifyBody(TextBody, kw_only=True):
    input: _Entries
    top_n: _Count = 5
    raw_scores: bool = False


B = TypeVar("B", bound=TextBody)


def read_json(body: bytes) -> dict[str, Any]:
    if body.count(b",") + body.count(b"[") > _MAX_SEPARATORS:
        raise TooLargeError(f"the body has over {_MAX_SEPARATORS:,} commas and brackets; split the request")
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"the body is not JSON in UTF-8 ({str(error)[:200]}); send a JSON object"
        ) from None
    if not isinstance(document, dict):
        raise RequestError('the body is not a JSON object; send one, like {"input": ["some text"]}')
    return document


def read_form(body: bytes, content_type: bytes) -> tuple[dict[str, Any], list[bytes]]:
    """Returns a multipart body's fields, and its `image` files."""
    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise RequestError("the multipart body has no boundary; leave Content-Type to the client library")
    if body.count(b"--" + boundary) > MAX_TEXTS:
        raise TooLargeError(f"the body has over {MAX_TEXTS:,} parts; split the request")
    fields: dict[str, Any] = {}
    files: list[bytes] = []
    ends: list[None] = []

    def on_field(field: Field) -> None:
        name, value = (
            (part or b"").decode("utf-8-sig", "replace") for part in (field.field_name, field.value)
        )
        if name == "image":
            raise RequestError("an `image` part is text, not a file; send it as in `curl -F image=@cat.jpg`")
        fields[name] = value.strip()

    def on_file(file: File) -> None:
        if file.field_name != b"image":
            raise RequestError("each file goes in a part called `image`, as in `curl -F image=@cat.jpg`")
        file.file_object.seek(0)
        files.append(file.file_object.read())

    try:
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            lambda: ends.append(None),
            boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
    except FormParserError as error:
        raise RequestError(f"the multipart body is malformed ({error}); send it again") from None
    if not ends:
        raise RequestError("the multipart body ends before its closing boundary; send it again")
    if not files or "input" in fields:
        raise RequestError(
            "a multipart body takes pictures, as in `curl -F image=@cat.jpg`; send text as JSON"
        )
    return fields | {"input": []}, files


def as_body(document: dict[str, Any], kind: type[B]) -> B:
    """Checks the fields. A null counts as left out. An unknown field is refused, since it may mean something."""
    given = {name: value for name, value in document.items() if value not in (None, _NOT_GIVEN.get(name))}
    if "max_chunks_per_doc" in given:
        raise RequestError(
            "a long document is truncated, and not scored in chunks; leave out `max_chunks_per_doc`"
        )
    if unknown := next((name for name in given if name not in kind.__struct_fields__), None):
        close = difflib.get_close_matches(unknown[:64].lower(), kind.__struct_fields__, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(kind.__struct_fields__)}"
        raise RequestError(f"this route has no field {unknown[:64]!r}; {hint}")
    for name in _WORDS:
        if isinstance(word := given.get(name), str):
            given[name] = word.strip().lower()
    try:
        return msgspec.convert(given, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"the body is not what this route takes: {str(error)[:300]}") from None


def texts_of(entries: Any, field: str, *, takes_objects: bool = False) -> list[str]:
    """Returns a list's strings, or a lone string as a list. With `takes_objects`, an entry may be {"text": ...}."""
    if isinstance(entries, str):
        return [entries]
    if not isinstance(entries, list):
        raise RequestError(f"`{field}` is a string or a list of strings")
    texts: list[str] = []
    for index, entry in enumerate(entries):
        text = entry.get("text") if takes_objects and isinstance(entry, dict) else entry
        if not isinstance(text, str):
            first = entry[0] if isinstance(entry, list) and entry else entry
            if type(first) is int and not texts:
                raise RequestError(_TOKEN_ARRAYS.format(field=field))
            expected = 'a string, or an object with a string as "text"' if takes_objects else "a string"
            raise RequestError(f"{field}[{index}] is not {expected}; send one for each entry")
        if index == MAX_TEXTS:
            raise wrong_count(len(entries), field)
        texts.append(text)
    return texts
