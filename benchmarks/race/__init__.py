"""perdure beside the floor and the peer. Each contestant is a process of its own, with a worker and a client."""
