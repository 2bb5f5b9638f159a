# The backends on fsspec, against Azurite and OpenSSH. These targets need root, npm, and Debian or Ubuntu.

STORAGE ?= $(CURDIR)/.venv/storage
STORAGE_TOOLS := $(STORAGE)/drivers/done $(STORAGE)/sshfs/done $(STORAGE)/azurite/done sshd
# Azure's clients look for outside addresses, so all runs in a network namespace that has only loopback.
WITH_SERVERS := PATH="$(STORAGE)/azurite/node_modules/.bin:$$PATH" unshare --net sh -c 'ip link set lo up && exec "$$@"' -
WITH_DRIVERS := env PYTHONPATH=$(STORAGE)/sshfs:$(STORAGE)/drivers
STORAGE_TESTS := $(call test_files,backends/backends backends/file_servers remotes/remotes store/rotation store/refs \
    store/scores export/publish export/publish_safety cli/cli base/input)

.PHONY: test-storage bench-storage sshd

test-storage: $(STORAGE_TOOLS)
	$(WITH_SERVERS) $(WITH_DRIVERS) TEST_SERVERS="azure sftp" $(BIN)/python -m pytest -q -k "azure or sftp" $(STORAGE_TESTS)

bench-storage: $(STORAGE_TOOLS)
	$(WITH_SERVERS) $(WITH_DRIVERS) $(BIN)/python -m bench.file_servers azure sftp $(OPTIONS)

$(STORAGE)/drivers/done: | .venv/dev.done
	$(INSTALL) --upgrade --target $(@D) adlfs
	touch $@

$(STORAGE)/sshfs/done: | .venv/dev.done
	$(INSTALL) --upgrade --no-deps --target $(@D) sshfs asyncssh
	touch $@

$(STORAGE)/azurite/done:
	npm install --silent --prefix $(@D) azurite@3
	touch $@

sshd:
	test -x /usr/sbin/sshd && command -v ip > /dev/null || \
	    { apt-get update --quiet && apt-get install --yes --quiet openssh-server iproute2; }
	mkdir -p /run/sshd
