"""The Open Inference Protocol over gRPC. It needs the `grpc` extra, so it is imported only if a port is set."""
