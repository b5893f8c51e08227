"""The stores that tests write to, and the limits that they run under."""

import contextlib
import gc
import itertools
import os
from dataclasses import dataclass

import fsspec
import pytest
import s3_server

import ckptlab

_numbers = itertools.count()


@dataclass
class Place:
    """A folder of its own in a store."""

    url: str
    options: dict

    @property
    def fs(self):
        return fsspec.core.url_to_fs(self.url, **self.options, use_listings_cache=False)[0]

    def holding(self, case):
        """The URL of a copy of that checkpoint."""
        files = [path for path in (case.folder / "checkpoint").rglob("*") if path.is_file()]
        self.fs.pipe({f"{self.url}/{path.relative_to(case.folder)}": path.read_bytes() for path in files})
        return f"{self.url}/{case.path.relative_to(case.folder)}"

    def open(self, case, **options):
        return case.open(self.holding(case), **{"storage_options": self.options} | options)

    def contents(self, name):
        root = self.fs._strip_protocol(f"{self.url}/{name}")
        # SeaweedFS keeps an emptied folder for a while, and s3fs takes it for an empty file.
        paths = [path for path, info in self.fs.find(root, detail=True).items() if path != root or info["size"]]
        return {path.removeprefix(root).lstrip("/"): self.fs.cat_file(path) for path in paths}

    def unfinished_uploads(self):
        if not self.options:
            return []
        prefix = self.url.removeprefix(f"s3://{s3_server.BUCKET}/")
        listed = self.fs.call_s3("list_multipart_uploads", Bucket=s3_server.BUCKET, Prefix=f"{prefix}/")
        return listed.get("Uploads", [])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from going through the libraries and the tests, which last until the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Keep what the tests cache out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def set_limits():
    """A function that changes limits until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(ckptlab.limits(**changes))


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if s3_server.find_weed() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS (`weed`, from conda-forge) is not installed")
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port):
    return Place(f"s3://{s3_server.BUCKET}/test-{next(_numbers)}", s3_server.options(s3_port))


@pytest.fixture
def proxy(s3_port):
    with s3_server.proxy(s3_port) as server:
        yield server


@pytest.fixture
def memory():
    place = Place(f"memory://test-{next(_numbers)}", {})
    yield place
    if place.fs.exists(place.url):
        place.fs.rm(place.url, recursive=True)


@pytest.fixture(params=["memory", "s3"])
def store(request):
    return request.getfixturevalue(request.param)
