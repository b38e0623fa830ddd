"""The code that runs inside a guest, and the wire protocol. It never imports `agentenv`."""
