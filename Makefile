PYTHON ?= python3
BIN := .venv/bin

.PHONY: run demo test test-quick test-slow test-releases lint stubs lock bench package release test-arm64 test-package test-systemd test-image test-node test-rollout test-robustness servers

run: .venv/.run
	@mkdir -p -m 700 .dev
	@echo 'In another terminal, try:'
	@echo '  $(BIN)/kmsplugin status --socket .dev/kms.sock'
	@echo 'Or, if you have grpcurl:'
	@echo '  grpcurl -plaintext unix://$(CURDIR)/.dev/kms.sock v2.KeyManagementService/Status'
	@exec $(BIN)/kmsplugin serve --init --config /dev/null --keyring .dev/keyring.json --socket .dev/kms.sock

demo: .venv/.run
	@exec scripts/demo

# The tests spend most of their time waiting for servers, so there are more workers than cores.
test: .venv/.dev servers
	@$(BIN)/python -m compileall -q kmsplugin
	$(BIN)/pytest -n 8 --maxschedchunk 1 $(ARGS)

test-quick: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal tests/unit $(ARGS)

test-releases:
	$(MAKE) test ARGS='-m releases -n 2'

test-slow:
	$(MAKE) test ARGS='-m slow'

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	scripts/generate-stubs --check

stubs: .venv/.dev
	scripts/generate-stubs

lock: .venv/.dev
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --generate-hashes --no-header \
		--no-annotate pyproject.toml -o requirements.lock
	$(BIN)/python -m installer.python

package: .venv/.dev
	$(BIN)/python -m installer

release: .venv/.dev
	$(BIN)/python -m installer release

bench: .venv/.dev servers
	$(BIN)/python -m bench $(ARGS)

test-rollout:
	$(MAKE) test ARGS='-m rollout -n 5 -rP'

test-robustness:
	$(MAKE) test ARGS='-m robustness -n 2 -rP'

# The package's Python is another version and another build than the one in .venv.
test-package: package
	printf '#!%s -I\n' $(CURDIR)/build/package/root/usr/lib/kmsplugin/bin/python* >build/package/kmsplugin
	cat build/package/root/usr/bin/kmsplugin >>build/package/kmsplugin
	chmod +x build/package/kmsplugin
	KMSPLUGIN_TEST_COMMAND=$(CURDIR)/build/package/kmsplugin $(MAKE) test

test-node: package servers
	tests/machine/node.sh

# It runs what `make release` has built.
test-arm64: .venv/.dev servers
	tests/machine/arm64.sh

test-systemd: package
	tests/machine/systemd.sh

test-image: .venv/.dev
	tests/machine/image.sh

servers:
	@scripts/install-test-servers

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11+; try PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch .venv/.run $@
