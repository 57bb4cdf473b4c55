"""The server's front door: KServe v2 over HTTP and gRPC, before lanes and a private Triton."""
