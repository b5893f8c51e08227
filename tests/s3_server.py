"""A real S3 server (SeaweedFS) on 127.0.0.1, and a proxy before it that counts requests and can spoil replies."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import s3fs

HOST, BUCKET = "127.0.0.1", "bucket"
KEYS = {"admin": ("dummy-admin-key", "dummy-admin-secret"), "reader": ("dummy-reader-key", "dummy-reader-secret")}
RIGHTS = {"admin": ["Admin", "Read", "List", "Write", "Tagging"], "reader": ["Read", "List"]}
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_weed():
    places = [os.environ.get("PATH", ""), str(Path(__file__).parent.parent / "build/seaweedfs/bin")]
    return shutil.which("weed", path=os.pathsep.join(places))


def options(port, who="admin"):
    """Everything is explicit, so that the client looks nowhere else."""
    key, secret = KEYS[who]
    endpoint = {"endpoint_url": f"http://{HOST}:{port}", "client_kwargs": {"region_name": "us-east-1"}}
    return {"key": key, "secret": secret, **endpoint}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


@contextlib.contextmanager
def serving(folder):
    """Yields the port, once `BUCKET` takes objects."""
    identities = [
        {"name": who, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": RIGHTS[who]}
        for who, (key, secret) in KEYS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    flags = {"dir": folder, "ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, "s3.config": folder / "s3.json", **ports}
    flags |= {"master.telemetry": "false", "s3.port.iceberg": 0, "volume.max": 100, "volume.minFreeSpace": 0}
    command = [
        find_weed(),
        "server",
        "-s3",
        "-master.raftHashicorp",
        *(f"-{key}={value}" for key, value in flags.items()),
    ]
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | {"TMPDIR": str(folder)})
    try:
        _wait_until_ready(server, ports["s3.port"], folder / "log")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():  # it has no flag to put all of these elsewhere
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()


def _wait_until_ready(server, port, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection((HOST, port)).close()
            fs = s3fs.S3FileSystem(**options(port), skip_instance_cache=True)
            with contextlib.suppress(FileExistsError):
                fs.call_s3("create_bucket", Bucket=BUCKET)
            fs.pipe_file(f"{BUCKET}/ready", b"yes" * 1000)
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@dataclass
class Request:
    method: str
    target: str
    is_copy: bool
    nbytes: int = 0  # of the reply

    @property
    def key(self):
        return self.target.partition("?")[0]

    @property
    def is_listing(self):
        return "list-type" in self.target


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        request = Request(self.command, self.path, "x-amz-copy-source" in self.headers)
        self.server.requests.append(request)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.spoil(request)
        if isinstance(fault, int):
            data = b"<Error><Code>SlowDown</Code></Error>" * (fault == 503 and self.command != "HEAD")
            return self.reply(fault, [("Content-Length", str(len(data)))], data)
        self.close_connection = fault is not None
        if fault == "drop":
            return None
        headers = {key: value for key, value in self.headers.items() if key != "Expect" or self.command != "PUT"}
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.behind)) as connection:
            connection.request(self.command, self.path, body, headers)
            answer = connection.getresponse()
            data = answer.read()
        if fault == "lose":
            return None
        request.nbytes = len(data)
        kept = [pair for pair in answer.getheaders() if pair[0].lower() not in ("transfer-encoding", "content-length")]
        length = answer.getheader("Content-Length") if self.command == "HEAD" else len(data)
        sent = data[: len(data) // 2] if fault == "cut" else data
        return self.reply(answer.status, [*kept, ("Content-Length", str(length or 0))], sent)

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """A client that hangs up is no fault of the test."""


@contextlib.contextmanager
def proxy(port):
    """Its `spoil(request)` may give a status to answer with, or a way to hang up.

    That is "drop" before the server hears the request, "lose" after it has acted, or "cut" halfway through the reply.
    """
    with _Proxy((HOST, 0), _Handler) as server:
        server.behind, server.requests, server.spoil = port, [], lambda request: None
        server.options = options(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
