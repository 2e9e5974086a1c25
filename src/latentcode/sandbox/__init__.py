"""Confined execution of untrusted programs. `pool` is the interface, and `runtime` runs inside the sandbox."""
