"""The run monitor, which decides from a transcript when an agent's run is no longer worth its cost."""
