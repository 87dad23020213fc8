"""A client that writes and reads Secrets all the while, and knows which ones the cluster has acknowledged."""

import base64
import contextlib
import random
import threading

import requests

from tests.harness.processes import repeating

MARK = "a-value-that-must-not-be-lost"


def value_of(name):
    return f"{MARK}-{name}"


class Client:
    def __init__(self, nodes, session):
        self.acknowledged, self.failures, self.requests = [], [], 0
        self.turn = threading.RLock()  # Hold it to keep the client still.
        self._nodes, self._session, self._written = nodes, session, 0
        self._restarts = {node: node.restarts for node in nodes}

    def running(self):
        def take_a_turn():
            with self.turn:
                self._write_and_read()

        return repeating(take_a_turn, pause=1)

    def write(self, node):
        """Returns the new Secret's name, if the apiserver has acknowledged it."""
        self._written += 1
        name = f"s{self._written}"
        if self._ask(node, "POST", "", {"metadata": {"name": name}, "stringData": {"value": value_of(name)}}):
            self.acknowledged.append(name)
            return name
        return None

    def missing_on(self, node):
        """Why this apiserver does not give every acknowledged Secret. Empty if it does."""
        try:
            reply = self._session.get(self._url(node, ""), timeout=20)
        except requests.RequestException as error:
            return f"{node.name}: {type(error).__name__}"
        if not reply.ok:
            return f"{node.name}: {reply.text[:400]}"
        found = {each["metadata"]["name"]: each.get("data", {}).get("value") for each in reply.json()["items"]}
        wrong = [
            name for name in self.acknowledged if base64.b64decode(found.get(name) or "").decode() != value_of(name)
        ]
        return f"{node.name} lacks {wrong[:5]}" if wrong else ""

    def answers(self, node, path):
        with contextlib.suppress(requests.RequestException):
            return self._session.get(f"https://{node.address}:6443{path}", timeout=5).ok
        return False

    def _write_and_read(self):
        nodes = [node for node in self._nodes if not self._is_restarting(node)]
        new = self.write(random.choice(nodes)) if nodes else None
        for node in nodes:
            for name in filter(None, (new, random.choice(self.acknowledged or [None]))):
                self._ask(node, "GET", f"/{name}")

    def _is_restarting(self, node):
        """`enable` and `disable` restart one apiserver at a time, which a balancer would leave out meanwhile."""
        restarts = node.restarts
        if restarts != self._restarts[node] and node.started_for == restarts and self.answers(node, "/readyz"):
            self._restarts[node] = restarts
        return node.restarts != self._restarts[node]

    def _ask(self, node, method, path, body=None):
        self.requests += 1
        try:
            reply = self._session.request(method, self._url(node, path), json=body, timeout=20)
            problem = "" if reply.ok else reply.text[:400]
        except requests.RequestException as error:
            problem = type(error).__name__
        if problem and node.restarts == self._restarts[node]:
            self.failures.append(f"{method} {path} through {node.name}: {problem}")
        return not problem

    def _url(self, node, path):
        return f"https://{node.address}:6443/api/v1/namespaces/default/secrets{path}"
