"""Servers that the page's tests can pause, and an address behind which they come and go."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

from tests.support.replies import ScriptedServer


class PausingServer(ScriptedServer):
    """After `pause_at`, the model waits once it has written that character, until the next call."""

    def __init__(self, model, **settings):
        super().__init__(model, **settings)
        self._pause = None, threading.Event()
        script = self.replies._script

        def pausing_script(context):
            token_id, resumed = self._pause
            if context[-1] == token_id:  # an ASCII character's token id is its code
                resumed.wait(120)
            return script(context)

        self.replies._script = pausing_script

    def pause_at(self, character):
        (_, resumed), self._pause = self._pause, (character and ord(character), threading.Event())
        resumed.set()

    def resume(self):
        self.pause_at(None)


class Forwarder(socketserver.ThreadingTCPServer):
    """Passes bytes to the server that `point_at` names, and drops any other's connections."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url, self.port = f"http://127.0.0.1:{self.server_address[1]}", None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def point_at(self, server):
        self.port = server and urlsplit(server.url).port

    def __exit__(self, *exception):
        self.port = None
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        if not (port := self.server.port):
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            other = {self.request: server, server: self.request}
            while self.server.port == port:
                for source in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)
