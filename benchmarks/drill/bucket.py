"""The drill's S3 server, and the proxy through which stores reach it."""

import asyncio
import contextlib
import re
import signal
import socket
import threading

from benchmarks.drill.plan import BUCKET_FREEZE, BUCKET_STOP, BUCKET_THROTTLE
from benchmarks.processes import HOST
from benchmarks.s3 import S3

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_THROTTLED_BODY = b"<Error><Code>SlowDown</Code></Error>"
_THROTTLED_HEAD = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: %d\r\n\r\n"
_THROTTLED_SHARES = 0.3, 1.0


class FaultyBucket:
    """SeaweedFS behind an HTTP proxy that runs on a thread of this process.

    A stop closes the proxy's port and connections. SeaweedFS itself is never killed, so that a
    lost object is always kvferry's fault.
    """

    def __init__(self, plan, journal):
        self.uploaded_bytes = 0
        self._port = plan.ports["bucket"]
        self._journal = journal
        self._rng = plan.options.dice("bucket")
        self._throttled_share = 0.0
        self._listener = None
        self._connection_tasks = set()
        directory = plan.path("bucket.data")
        directory.mkdir()
        self._server = S3(directory)
        self.pid = self._server.process.pid
        self.variables = self._server.variables(self._port)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="bucket-proxy", daemon=True).start()
        self._run_on_loop(self._listen())

    def inject_fault(self, kind):
        if kind == BUCKET_FREEZE:
            self._server.process.send_signal(signal.SIGSTOP)
        elif kind == BUCKET_STOP:
            self._run_on_loop(self._disconnect())
        else:
            self._throttled_share = self._rng.choice(_THROTTLED_SHARES)

    def recover(self):
        self._server.process.send_signal(signal.SIGCONT)
        self._throttled_share = 0.0
        self._run_on_loop(self._listen())

    def close(self):
        self._run_on_loop(self._disconnect())
        self._server.close()

    def _run_on_loop(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self):
        if self._listener is None:
            # asyncio's own server fails if it is closed while it accepts a connection.
            self._listener = socket.create_server((HOST, self._port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept_client)

    async def _disconnect(self):
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        for task in self._connection_tasks:
            task.cancel()
        await asyncio.gather(*self._connection_tasks, return_exceptions=True)

    def _accept_client(self):
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            task = self._loop.create_task(self._serve_client(connection))
            self._connection_tasks.add(task)
            task.add_done_callback(self._connection_tasks.discard)

    async def _serve_client(self, connection):
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(contextlib.suppress(OSError, asyncio.IncompleteReadError))
            client_reader, client_writer = await asyncio.open_connection(sock=connection)
            cleanup.callback(client_writer.transport.abort)
            server_reader, server_writer = await asyncio.open_connection(HOST, self._server.port)
            cleanup.callback(server_writer.transport.abort)
            replies = asyncio.create_task(_forward_replies(server_reader, client_writer))
            cleanup.callback(replies.cancel)
            while True:
                await self._forward_request(client_reader, client_writer, server_writer)

    async def _forward_request(self, client_reader, client_writer, server_writer):
        head = await client_reader.readuntil(b"\r\n\r\n")
        content_length = _CONTENT_LENGTH.search(head)
        body = await client_reader.readexactly(int(content_length[1]) if content_length else 0)
        if self._throttled_share and self._rng.random() < self._throttled_share:
            self._journal.write_injected_error("bucket", BUCKET_THROTTLE)
            client_writer.write(_THROTTLED_HEAD % len(_THROTTLED_BODY))
            if not head.startswith(b"HEAD "):
                client_writer.write(_THROTTLED_BODY)
            return
        self.uploaded_bytes += len(body)
        server_writer.write(head + body)
        await server_writer.drain()


async def _forward_replies(server_reader, client_writer):
    with contextlib.closing(client_writer), contextlib.suppress(OSError):
        while data := await server_reader.read(1 << 18):
            client_writer.write(data)
            await client_writer.drain()
