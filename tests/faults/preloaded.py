"""What `forking` imports once for all of its children. A module that is missing costs only time."""

# ruff: noqa: F401

import gc

import cryptography.x509
import pytest

import crail.cli.commands.datanode
import crail.cli.commands.namenode
import crail.cli.logs
import crail.client.blocking.client
import crail.datanode.server
import crail.namenode.server
import tests.faults.arbiter
import tests.faults.contents
import tests.faults.forking

# Otherwise each child's first collection would copy every page that it shares.
gc.freeze()
