"""A real S3 server, MinIO, on the loopback interface."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from pyarrow import fs

from tests.support import wait_until

MINIO_PATH = shutil.which("minio", path=f"{sys.prefix}/s3/bin:{os.environ['PATH']}")
ACCESS_KEY_ID = "dummy-key-id"
SECRET_ACCESS_KEY = "dummy-secret-key"


class S3Server:
    """A server with one bucket, named `bucket`. It keeps its port and objects across restarts."""

    def __init__(self, directory):
        self._directory = directory
        self._process = None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.endpoint_url = f"http://{self._address}"
        self.filesystem = None

    def start(self):
        environment = {
            "HOME": str(self._directory),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": ACCESS_KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET_ACCESS_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
        }
        self._process = subprocess.Popen(
            [MINIO_PATH, "server", "--quiet", "--address", self._address, self._directory / "disk"],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.filesystem = fs.S3FileSystem(
            endpoint_override=self.endpoint_url, region="us-east-1", allow_bucket_creation=True
        )
        wait_until(self._try_create_bucket)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def put_object(self, key, data):
        with self.filesystem.open_output_stream(f"bucket/{key}", compression=None) as stream:
            stream.write(data)

    def _try_create_bucket(self):
        try:
            self.filesystem.create_dir("bucket")
        except OSError:
            return False
        return True


@contextmanager
def start_s3_server(directory):
    """Yield a running `S3Server`, to which this process and its children send all S3 requests."""
    server = S3Server(directory)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint_url)
        monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY)
        server.start()
        try:
            yield server
        finally:
            server.kill()
