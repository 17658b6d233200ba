"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from benchmarks.processes import HOST, START_TIMEOUT_S, free_port

BUCKET, SECRET = "cache", "secret-of-the-tests"
ADMIN, WRITER, READER = "AKIAOFTHEADMIN", "AKIAOFTHEWRITER", "AKIAOFTHEREADER"
_ACTIONS = {ADMIN: ["Admin"], WRITER: ["Read", "List", "Write"], READER: ["Read", "List"]}


class S3:
    """It has one bucket, BUCKET."""

    def __init__(self, folder):
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": may}
            for key, may in _ACTIONS.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        flags = {"dir": folder, "ip": HOST, "ip.bind": HOST, "master.telemetry": "false"}
        flags |= {"master.peers": "none", "volume.max": 64, "volume.minFreeSpace": "100MiB"}
        flags |= {"s3": "true", "s3.config": "s3.json", "s3.iam": "false", "s3.port.iceberg": 0}
        for part in "master", "volume", "filer", "s3":
            flags |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
        self.port = flags["s3.port"]
        self._ports = [port for name, port in flags.items() if ".port" in name]
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # One volume is enough, and it is slow to make more.
        variables = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        self.process = subprocess.Popen(command, cwd=folder, env=variables, **quiet)
        try:
            self._make_bucket()
        except BaseException:
            self.close()
            raise

    def _make_bucket(self):
        """An administrator's first put does that. A second waits out the server's warm-up."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BaseError):
                for _ in range(2):
                    self.client(key=ADMIN).put("first", b"x")
                return
            time.sleep(0.05)
        raise RuntimeError(f"This did not start: {self.process.args}")

    def variables(self, port=None):
        """All that a store needs, so that it looks for credentials nowhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{port or self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port or self.port}",
            "AWS_ACCESS_KEY_ID": WRITER,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": HOST,
        }

    def client(self, prefix=None, key=WRITER):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=f"http://{HOST}:{self.port}",
            aws_endpoint_url_s3=f"http://{HOST}:{self.port}",
            access_key_id=key,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def close(self):
        self.process.kill()  # it would take 10 s to stop by itself
        self.process.wait()
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
