"""Keeps Ray from starting its dashboard process, which looks up cloud metadata addresses even when switched off."""

import sys

import ray._private.utils
from ray._private.node import Node

if not hasattr(Node, "start_api_server"):
    sys.exit("this Ray starts its dashboard in another way: install the release that ci/requirements/verl.txt pins")
Node.start_api_server = lambda self, **options: None
# With Ray's extras installed, each node's agent would load the dashboard's modules too.
ray._private.utils.get_dashboard_dependency_error = lambda: ImportError("the minimal agent is enough")
