# Any Debian-like base with Python 3.11 or later and its venv module, for amd64 or arm64.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY requirements.lock /src/
RUN python3 -m venv /opt/kmsplugin \
 && /opt/kmsplugin/bin/pip install --no-cache-dir --require-hashes --only-binary :all: -r /src/requirements.lock
COPY pyproject.toml README.md /src/
COPY kmsplugin /src/kmsplugin
RUN /opt/kmsplugin/bin/pip install --no-cache-dir --no-deps /src \
 && /opt/kmsplugin/bin/pip check \
 && /opt/kmsplugin/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/kmsplugin /opt/kmsplugin
# The official base ships no bytecode for its standard library, and our user cannot write any.
RUN python3 -m compileall -q -x '/(tests?|site-packages|dist-packages)/' "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# tpm2-tools opens a sealed keyring.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends tpm2-tools \
 && rm -r /var/lib/apt/lists/* \
 && install -d -o 65532 -g 65532 /run/kmsplugin \
 && install -d -o 65532 -g 65532 -m 700 /var/lib/kmsplugin
ENV PATH=/opt/kmsplugin/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
HEALTHCHECK --interval=30s --timeout=10s CMD ["kmsplugin", "status"]
ENTRYPOINT ["kmsplugin"]
CMD ["serve"]
