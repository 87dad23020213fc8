"""Connects to etcd with what etcdctl takes, and says in words why a connection fails."""

import contextlib
import http.client
import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import grpc

from kmsplugin.daemon import tls
from kmsplugin.daemon.errors import ConfigError, quoted

# No page is ever refused as too large: by then etcd has paid for it.
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("SingleThreadedUnaryStream", 1),  # Or grpcio starts a thread for every page of a scan.
]
_HOST_AND_PORT = re.compile(r"(?:\[([^\]\s]+)\]|([^\[\]\s:/@]*))(?::([0-9]{1,5}))?(?:/.*)?")
_TIMEOUT = 3.0


@dataclass(frozen=True)
class EtcdLogin:
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    user: str = ""
    password: str = field(default="", repr=False)


class Diagnosis(NamedTuple):
    cause: str
    fix: str = ""  # Empty if etcd does not answer at all.


class Dialer:
    """One endpoint with its TLS files, which are checked before any connection is made."""

    def __init__(self, endpoint: str, login: EtcdLogin) -> None:
        if (login.cert is None) != (login.key is None):
            raise ConfigError("--cert and --key go together")
        found = re.fullmatch(r"(?:(unixs?):(?://)?|([A-Za-z]+)://)?(.*)", endpoint, re.DOTALL)
        scheme, place = ((found[1] or found[2] or "").lower(), found[3]) if found else ("", "")
        self._address: str | tuple[str, int]
        if scheme in ("unix", "unixs"):
            self._address, self._target = place, f"unix:{quote(place)}"
            self._name = Path(place).name.partition(":")[0]
        elif (
            scheme in ("", "http", "https")
            and (parts := _HOST_AND_PORT.fullmatch(place))
            and int(parts[3] or 0) < 2**16
        ):
            # Tutorials put brackets around an IPv4 address, and etcdctl takes them.
            self._name, port = parts[1] or parts[2] or "localhost", int(parts[3] or 443)
            self._address = self._name, port
            self._target = f"[{self._name}]:{port}" if ":" in self._name else f"{self._name}:{port}"
        else:
            raise ConfigError(f"--etcd: expected an endpoint such as https://127.0.0.1:2379, not {quoted(endpoint)}")
        self._secure = scheme in ("https", "unixs") or (not scheme and bool(login.cacert or login.cert))
        self._ca = self._pair = None
        if self._secure:
            self._ca = tls.Pem.read(login.cacert, "--cacert", ConfigError) if login.cacert else tls.system_authorities()
            if login.cert and login.key:
                self._pair = (
                    tls.Pem.read(login.cert, "--cert", ConfigError),
                    tls.Pem.read(login.key, "--key", ConfigError),
                )
            # `diagnose` must be taken for the gRPC client that has failed.
            self._context = tls.client_context(self._ca, self._pair, ConfigError, protocol="h2")

    def channel(self) -> grpc.Channel:
        if not self._secure:
            return grpc.insecure_channel(self._target, _OPTIONS)
        cert, key = (each.data for each in self._pair) if self._pair else (None, None)
        credentials = grpc.ssl_channel_credentials(self._ca.data if self._ca else None, key, cert)
        return grpc.secure_channel(
            self._target, credentials, [*_OPTIONS, ("grpc.ssl_target_name_override", self._name)]
        )

    def metrics(self, port: int | None = None) -> str:
        """The Prometheus metrics on etcd's client port, or over plain HTTP on another. Empty if there are none."""
        connection = http.client.HTTPConnection(self._name)
        try:
            if port and isinstance(self._address, tuple):
                connection.sock = socket.create_connection((self._name, port), _TIMEOUT)
            else:
                connection.sock = self._connect()
            if self._secure and not port:
                context = tls.client_context(self._ca, self._pair, ConfigError)
                connection.sock = context.wrap_socket(connection.sock, server_hostname=self._name)
            connection.request("GET", "/metrics")
            return connection.getresponse().read(8 << 20).decode(errors="replace")
        except (OSError, http.client.HTTPException):
            return ""
        finally:
            connection.close()

    def is_local(self) -> bool:
        """Whether the endpoint is a socket's file, or an address of this machine."""
        if not isinstance(self._address, tuple):
            return True
        with contextlib.suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(self._name, 0, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                probe.bind(address)
            return True
        return False

    def diagnose(self) -> Diagnosis | None:
        """gRPC hides the cause behind codes such as TSI_DATA_CORRUPTED, so this connects once more to hear it."""
        try:
            with contextlib.closing(self._connect()) as raw:
                return self._handshake(raw) if self._secure else self._wants_tls(raw)
        except (OSError, UnicodeError) as error:
            return Diagnosis(str(getattr(error, "strerror", None) or "no answer"))

    def _connect(self) -> socket.socket:
        if isinstance(self._address, tuple):
            return socket.create_connection(self._address, _TIMEOUT)
        raw = socket.socket(socket.AF_UNIX)
        raw.settimeout(_TIMEOUT)
        try:
            raw.connect(self._address)
        except OSError:
            raw.close()
            raise
        return raw

    def _handshake(self, raw: socket.socket) -> Diagnosis | None:
        try:
            with (
                self._context.wrap_socket(raw, server_hostname=self._name) as secure,
                contextlib.suppress(TimeoutError),
            ):
                secure.recv(1)  # With TLS 1.3, the verdict on our certificate comes after the handshake.
        except ssl.SSLCertVerificationError as error:
            if "mismatch" in error.verify_message:
                return Diagnosis(f"its certificate does not name {self._name}", "use an address that it names")
            if "expired" in error.verify_message:
                fix = "renew it, as with `kubeadm certs renew etcd-server`, and restart that member"
                return Diagnosis("its own certificate or its CA's has expired", fix)
            return Diagnosis(
                f"its certificate is not trusted ({error.verify_message})", "--cacert must be etcd's own CA"
            )
        except (ssl.SSLError, ConnectionError) as error:
            if "ALERT" not in (getattr(error, "reason", None) or ""):
                return Diagnosis("it does not speak TLS", "use http://")
            if self._pair is None:
                return Diagnosis("it asks for a client certificate", "give --cert and --key")
            if problem := tls.out_of_date(self._pair[0]):
                return Diagnosis(problem, "renew it, as with `kubeadm certs renew apiserver-etcd-client`")
            return Diagnosis(f"it rejects the certificate in {self._pair[0].name}", "give one from etcd's CA")
        return None

    def _wants_tls(self, raw: socket.socket) -> Diagnosis | None:
        try:
            tls.client_context(None, None, ConfigError).wrap_socket(raw, server_hostname="etcd").close()
        except ssl.SSLCertVerificationError:
            return Diagnosis("it speaks TLS", "use https:// with --cacert, --cert and --key")
        except OSError:
            pass
        return None
