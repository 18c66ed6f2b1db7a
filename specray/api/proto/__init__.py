"""The gRPC interface. `make proto` writes the _pb2 files from inference.proto."""
