"""Streams a multipart upload to disk, so that its size costs no memory."""

import asyncio
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from converters.errors import OptionError
from converters.source import SAMPLES_LIMIT_BYTES, is_confined
from engines.sizes import format_size
from service.errors import RequestError, TooLargeError
from service.http.body import too_large
from service.store.labels import LABELS_LIMIT_BYTES, Labels, read_labels
from service.store.layout import LABELS_FILE, SAMPLES_FILE, file_path
from service.store.repository import write_record
from service.version_options import UploadFields

_MAX_PARTS = 10_000
_FIELD_LIMIT_BYTES = 4096
_WRITE_BYTES = 1 << 20
_EXAMPLE = "as in `curl -F model=@model.onnx`"


@dataclass
class Upload:
    files: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


async def receive_upload(request: Request, directory: Path, limit_bytes: int) -> Upload:
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise RequestError(
            f"an upload is multipart/form-data, with the file in a part called `model`, {_EXAMPLE}"
        )
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large(limit_bytes, "--max-upload-size")
    reader, pending, size = _PartReader(directory), bytearray(), 0
    try:
        parser = MultipartParser(parameters[b"boundary"], reader.callbacks())
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit_bytes:
                raise too_large(limit_bytes, "--max-upload-size")
            pending += chunk
            if len(pending) >= _WRITE_BYTES or not chunk:
                await asyncio.to_thread(parser.write, bytes(pending))
                pending.clear()
    except FormParserError as error:
        raise RequestError(f"the multipart body is malformed ({error}); send it {_EXAMPLE}") from None
    finally:
        reader.close()
    if not reader.is_complete:
        raise RequestError("the multipart body ends before its closing boundary; send the upload again")
    if not reader.upload.files:
        raise RequestError(f"the upload has no part called `model`; send the file {_EXAMPLE}")
    if reader.labels:
        await asyncio.to_thread(write_record, directory / LABELS_FILE, reader.labels)
    return reader.upload


class _PartReader:
    def __init__(self, directory: Path) -> None:
        self.upload = Upload()
        self.labels: Labels = {}
        self.is_complete = False
        self._directory = directory
        self._parts = self._label_bytes = 0
        self._header, self._disposition, self._text = bytearray(), b"", bytearray()
        self._field = ""
        self._file: BinaryIO | None = None

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: _append(self._header, data[start:end]),
            "on_header_value": lambda data, start, end: _append(self._text, data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_part,
            "on_part_data": self._take,
            "on_part_end": self._end_part,
            "on_end": self._end,
        }

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._text)
        self._header.clear()
        self._text.clear()

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise TooLargeError(f"an upload has at most {_MAX_PARTS} parts; save the weights in one file")
        parameters = parse_options_header(self._disposition)[1]
        self._disposition = b""
        self._field = _text(parameters.get(b"name", b""))
        if self._field == "model":
            self._begin_file(parameters.get(b"filename"))
        elif self._field == "samples":
            if b"filename" not in parameters or (self._directory / SAMPLES_FILE).exists():
                raise RequestError("`samples` is one file; send it as in `curl -F samples=@samples.npz`")
            self._file = (self._directory / SAMPLES_FILE).open("wb")
        elif self._field.partition(".")[0] == "labels":
            if b"filename" not in parameters or self._labelled_output in ("", *self.labels):
                raise RequestError(
                    "labels are one file for an output, as in `curl -F labels.OUTPUT=@labels.txt`"
                )
            self._file = io.BytesIO()
        else:
            UploadFields.check_names([self._field])

    @property
    def _labelled_output(self) -> str:
        return self._field.partition(".")[2]

    def _begin_file(self, given: bytes | None) -> None:
        if given is None:
            raise RequestError(f"the `model` part is text, not a file; put @ before its path, {_EXAMPLE}")
        name = _text(given) or "model.onnx"
        if not is_confined(name) or len(name) > 1024:
            raise RequestError(
                f"the file name {name[:140]!r} leaves the upload; send a relative name with no `..`"
            )
        if name in self.upload.files:
            raise RequestError(
                f"two parts carry the file name {name!r}; send each file once, and one from a subfolder under "
                "its path, as in `curl -F 'model=@1_Pooling/config.json;filename=1_Pooling/config.json'`"
            )
        self._file = file_path(self._directory, len(self.upload.files)).open("wb")
        self.upload.files.append(name)

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._file is not None:
            self._file.write(memoryview(data)[start:end])
            if isinstance(self._file, io.BytesIO):
                self._label_bytes += end - start
                if self._label_bytes > LABELS_LIMIT_BYTES:
                    raise TooLargeError(
                        f"the labels are over {format_size(LABELS_LIMIT_BYTES)}; shorten them"
                    )
            if self._field == "samples" and self._file.tell() > SAMPLES_LIMIT_BYTES:
                raise TooLargeError(
                    f"the samples are over {format_size(SAMPLES_LIMIT_BYTES)}; a few hundred rows are enough"
                )
        else:
            _append(self._text, data[start:end])

    def _end_part(self) -> None:
        if isinstance(self._file, io.BytesIO):
            self._file.seek(0)
            self.labels[self._labelled_output] = read_labels(self._file, self._field)
        if self._file is not None:
            self.close()
            return
        options, value = self.upload.options, _text(self._text)
        self._text.clear()
        if UploadFields.is_repeatable(self._field):
            options.setdefault(self._field, []).extend(filter(str.strip, value.splitlines()))
        elif options.setdefault(self._field, value) != value:
            raise OptionError(f"{self._field} is given twice, with different values; keep one")

    def _end(self) -> None:
        self.is_complete = True


def _append(buffer: bytearray, data: bytes) -> None:
    if len(buffer) + len(data) > _FIELD_LIMIT_BYTES:
        raise TooLargeError(
            f"an option or a part's header is over {_FIELD_LIMIT_BYTES} bytes; it is not a part that takes a file"
        )
    buffer += data


def _text(data: bytes | bytearray) -> str:
    return data.decode("utf-8-sig", "replace").strip()
