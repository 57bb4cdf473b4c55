"""amdinfer's own HTTP routes, gRPC service and WebSocket protocol, served on top of our client."""
