"""The gRPC interface. Its .proto and generated modules are in specray.api.proto."""
