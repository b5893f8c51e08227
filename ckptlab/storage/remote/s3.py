"""S3, through s3fs: listings that reach into subfolders, conditional reads, and multipart uploads."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from fsspec.asyn import sync

from ckptlab.errors import PathNotFoundError, unless_unreadable
from ckptlab.storage.remote.store import REQUESTS_AT_ONCE, Listing, ObjectInfo, Store, at_once

DEEP_PAGES = 5  # of 1,000 keys; a larger tree is listed a folder at a time
READ_STEP = 2**20


def tuned(options: Mapping[str, Any]) -> dict[str, Any]:
    """Room for our requests. botocore's own tries would multiply ours, and a dead server take minutes to show."""
    ours = {"max_pool_connections": 4 * REQUESTS_AT_ONCE, "retries": {"total_max_attempts": 1}}
    return {**options, "config_kwargs": ours | dict(options.get("config_kwargs") or {})}


class S3Store(Store):
    checks_reads = joins_parts = True

    def __init__(self, fs: Any, url: str, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(fs, url, path, options)
        fs.retries = 1  # s3fs would try again with a body that is spent, and so store an empty part

    def _request(self, method: str, path: str, verb: str, **arguments: Any) -> Any:
        bucket, _, key = path.partition("/")
        return self.call(path, verb, self.fs.call_s3, method, Bucket=bucket, Key=key, **arguments)

    def look_up(self, path: str) -> ObjectInfo | Listing | None:
        with unless_unreadable():  # one may be allowed to read an object, and not to list
            if listing := self.listing(path, deep=True):
                return listing
        return self.stat(path) if "/" in path else self.listing(path, deep=False)

    def stat(self, path: str) -> ObjectInfo | None:
        reply = self._request("head_object", path, "read")
        return ObjectInfo(reply["ContentLength"], reply["ETag"].strip('"'))

    def listing(self, path: str, deep: bool) -> Listing:
        pages = list(islice(self._pages(path), DEEP_PAGES)) if deep else []
        if not pages or pages[-1].get("IsTruncated"):
            pages = list(self._pages(path, Delimiter="/"))
        listing, skip = Listing(), len(_prefix(path))
        for page in pages:
            listing |= dict.fromkeys(folder["Prefix"][skip:-1] for folder in page.get("CommonPrefixes", ()))
            for item in page.get("Contents", ()):
                _enter(listing, item["Key"][skip:].split("/"), ObjectInfo(item["Size"], item["ETag"].strip('"')))
        listing.pop("", None)
        return listing

    def _pages(self, path: str, **arguments: Any) -> Iterator[Any]:
        while True:
            yield (page := self._request("list_objects_v2", path, "listed", Prefix=_prefix(path), **arguments))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _read(self, path: str, version: str | None, start: int, buffer: memoryview) -> int:
        bucket, _, key = path.partition("/")
        wanted = {"Range": f"bytes={start}-{start + len(buffer) - 1}", "IfMatch": f'"{version}"'}
        reply = self.fs.call_s3("get_object", Bucket=bucket, Key=key, **wanted)
        return sync(self.fs.loop, _drain, reply, buffer)

    def objects(self, path: str) -> list[str]:
        bucket = path.partition("/")[0]
        below = [f"{bucket}/{item['Key']}" for page in self._pages(path) for item in page.get("Contents", ())]
        try:
            self.stat(path)
        except PathNotFoundError:
            return below
        return [path, *below]

    def _remove(self, path: str) -> None:
        self._request("delete_object", path, "removed")

    def remove_folder(self, path: str) -> None:
        self.remove(self.objects(path))

    def begin_upload(self, path: str, scratch: str) -> str:
        return self._request("create_multipart_upload", path, "written")["UploadId"]

    def has_upload(self, path: str, upload: str) -> bool:
        with unless_unreadable():
            return bool(self._request("list_parts", path, "listed", UploadId=upload, MaxParts=1))
        return False

    def put_part(self, path: str, upload: str, number: int, data: memoryview) -> str:
        bucket, _, key = path.partition("/")
        part = {"Bucket": bucket, "Key": key, "UploadId": upload, "PartNumber": number}
        return self.call(path, "written", lambda: self.fs.call_s3("upload_part", Body=_Body(data), **part))["ETag"]

    def complete(self, path: str, upload: str, receipts: Sequence[str]) -> None:
        receipts = receipts or [self.put_part(path, upload, 1, memoryview(b""))]
        parts = [{"PartNumber": number, "ETag": receipt} for number, receipt in enumerate(receipts, 1)]
        with contextlib.suppress(PathNotFoundError):  # a try whose reply was lost has ended it; the size will tell
            self._request(
                "complete_multipart_upload", path, "written", UploadId=upload, MultipartUpload={"Parts": parts}
            )
        self.fs.invalidate_cache(path)

    def abort(self, folder: str, known: Iterable[tuple[str, str]], paths: Collection[str]) -> None:
        def drop(upload: tuple[str, str]) -> None:
            with unless_unreadable():  # it may have been completed
                self._request("abort_multipart_upload", upload[0], "removed", UploadId=upload[1])

        at_once(drop, known)
        with unless_unreadable():  # those whose ids never came or were never recorded, if we may list them
            listed = self._request("list_multipart_uploads", folder, "listed", Prefix=_prefix(folder))
            bucket = folder.partition("/")[0]
            found = [(f"{bucket}/{one['Key']}", one["UploadId"]) for one in listed.get("Uploads", ())]
            at_once(drop, [upload for upload in found if upload[0] in paths])


class _Body(io.RawIOBase):
    """As a stream it is sent a piece at a time. As bytes it would be copied whole, several times over."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        piece = self._data[self._position :][: None if size < 0 else size]
        self._position += len(piece)
        return bytes(piece)


def _prefix(path: str) -> str:
    key = path.partition("/")[2]
    return f"{key}/" if key else ""


def _enter(listing: Listing, parts: Sequence[str], entry: ObjectInfo) -> None:
    """Put a key into the listing. One that ends in a slash marks a folder, which hides an object of its name."""
    *folders, name = parts
    for folder in folders:
        if not isinstance(inner := listing.get(folder), dict):
            inner = listing[folder] = {}
        listing = inner
    if name:
        listing.setdefault(name, entry)


async def _drain(reply: Any, buffer: memoryview) -> int:
    """Straight into `buffer`: joining the body first would copy it twice more."""
    body, count = reply["Body"], 0
    try:
        if reply["ContentLength"] != len(buffer):
            return reply["ContentLength"]
        while chunk := await body.read(READ_STEP):
            buffer[count : count + len(chunk)] = chunk
            count += len(chunk)
        return count
    finally:
        if asyncio.iscoroutine(closing := body.close()):
            await closing
