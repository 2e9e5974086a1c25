"""Best-of-N and safe generation, shared by the library, the command line and the server."""
