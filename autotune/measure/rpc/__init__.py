"""One device behind a gRPC server, and the tuner's side of any number of such servers."""

import os

from autotune.spec.errors import require_extra

require_extra("rpc", "grpc")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as exceptions; it would print them as well
