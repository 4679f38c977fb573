"""moto's S3 server on loopback, in a process of its own, with faults that a test can switch on.

A fault is a file in the server's folder, named after a bucket, that holds a method and a pattern:
`BUCKET.fail` fails the next matching requests, one for each of its lines, and `BUCKET.hold` holds a
matching request, and leaves `BUCKET.held`, until the file is deleted.
"""

import contextlib
import logging
import os
import re
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

from pglife._os.processes import die_with_parent
from tests.support.leaks import until

_BUSY = b"<Error><Code>InternalError</Code><Message>Please try again.</Message></Error>"


class Server:
    def __init__(self, folder):
        self._folder = folder
        until((folder / "port").exists, "the S3 server", 120)
        self.endpoint = f"http://127.0.0.1:{(folder / 'port').read_text()}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # Any retry is then pglife's.
            "NO_PROXY": "127.0.0.1",
        }

    def new_bucket(self):
        name = f"bucket{os.urandom(4).hex()}"
        self._request("PUT", name)
        return name

    def keys(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self._request("GET", bucket))

    def begin_upload(self, bucket, key):
        self._request("POST", f"{bucket}/{key}?uploads")

    def uploads(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self._request("GET", f"{bucket}?uploads"))

    def _request(self, method, path):
        request = urllib.request.Request(f"{self.endpoint}/{path}", method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=60) as reply:
            return reply.read().decode()

    def fault(self, bucket, kind):
        return self._folder / f"{bucket}.{kind}"


@contextlib.contextmanager
def server(folder):
    command = [sys.executable, "-m", "tests.support.s3", str(folder)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield Server(folder)
        finally:
            process.kill()


def _serve(folder):
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    s3 = DomainDispatcherApplication(create_backend_app)
    lock = threading.Lock()

    def lines(file):
        with contextlib.suppress(FileNotFoundError):
            return file.read_text().splitlines()
        return []

    def application(request, respond):
        bucket = request["PATH_INFO"].split("/")[1]
        line = f"{request['REQUEST_METHOD']} {request['PATH_INFO']}?{request['QUERY_STRING']}"
        hold = folder / f"{bucket}.hold"
        fail = folder / f"{bucket}.fail"
        with lock:
            planned = lines(fail)
            fault = next((each for each in planned if re.search(each, line)), None)
            if fault:
                planned.remove(fault)
                fail.write_text("\n".join(planned))
        is_held = any(re.search(each, line) for each in lines(hold))
        if not (fault or is_held):
            with lock:  # moto's buckets are not safe for threads.
                return s3(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        if is_held:
            hold.with_suffix(".held").touch()
            until(lambda: not hold.exists(), "the end of the hold", 120)
        respond("500 Internal Server Error", [("Content-Length", str(len(_BUSY)))])
        return [_BUSY]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listening = make_server("127.0.0.1", 0, application, threaded=True)
    (folder / "draft").write_text(str(listening.port))
    (folder / "draft").rename(folder / "port")
    listening.serve_forever()


if __name__ == "__main__":
    die_with_parent()
    _serve(Path(sys.argv[1]))
