"""What `forking` imports once for all of its children. A module that is missing costs only time."""

# ruff: noqa: F401

import gc

import cryptography.x509
import pytest
import s3fs

import crail.backing.s3
import crail.backing.server
import crail.cli.commands.backing
import crail.cli.commands.datanode
import crail.cli.commands.mount
import crail.cli.commands.namenode
import crail.cli.logs
import crail.client.blocking.client
import crail.datanode.server
import crail.mount.filesystem
import crail.namenode.server
import tests.faults.arbiter
import tests.faults.backed

# Otherwise each child's first collection would copy every page that it shares.
gc.freeze()
