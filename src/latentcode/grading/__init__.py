"""Oracles, verdicts and mutation testing. Programs run only in `latentcode.sandbox`."""
