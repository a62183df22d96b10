"""One device behind a gRPC server, and the tuner's side of any number of such servers."""
