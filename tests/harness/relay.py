"""A TCP relay that can add a round trip, hang or refuse, and that counts HTTP requests."""

import contextlib
import itertools
import socket
import threading
import time

from tests.harness.processes import free_port


class Relay:
    def __init__(self, *ports, round_trip=0.0):
        """With several ports, it is a balancer that takes them in turn."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.round_trip = round_trip
        self.requests = []
        self.cuts = 0  # How many more connections it hangs up on, once they have said something.
        self._ports = itertools.cycle(ports)
        self._flowing = threading.Event()
        self._listener = None
        self._sockets = set()
        self._forgotten = set()
        self.restore()

    def restore(self):
        self._flowing.set()
        if self._listener is None:
            self._listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
            threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def hang(self):
        self._flowing.clear()

    def hang_anew(self):
        """Closes the open connections first. A request that gets no answer on one is sent again, and counts twice."""
        self.refuse()
        self.restore()
        self.hang()

    def forget(self):
        """As a firewall does: what is sent on the connections that are open now is dropped, with no reset."""
        self._forgotten |= self._sockets

    @property
    def connections(self):
        return self._sockets.copy()

    def refuse(self):
        listener, self._listener = self._listener, None
        for each in filter(None, [listener, *self._sockets.copy()]):
            self._close(each)
        self._flowing.set()

    def count(self, text):
        return sum(text in request for request in self.requests)

    def _accept(self, listener):
        while True:
            try:
                client, _ = listener.accept()
            except OSError:
                return
            if self.cuts:
                self.cuts -= 1
                client.recv(1 << 16)
                client.close()
                continue
            try:
                server = socket.create_connection(("127.0.0.1", next(self._ports)))
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except OSError:
                client.close()
                continue
            self._sockets |= {client, server}
            for arguments in ((client, server, True), (server, client, False)):
                threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, outward):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self._listener:
                if source in self._forgotten:
                    continue
                # The whole delay falls on a request's first line, so a body that follows does not pay it again.
                if outward and b" HTTP/1.1\r\n" in data:
                    self.requests.append(data.partition(b" HTTP/1.1\r\n")[0].decode("latin-1"))
                    time.sleep(self.round_trip)
                self._flowing.wait()
                sink.sendall(data)
        self._close(source)
        self._close(sink)

    def _close(self, each):
        self._sockets.discard(each)
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
