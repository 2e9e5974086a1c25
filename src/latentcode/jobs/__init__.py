"""The resumable job runner, its disk cache and its Ray backend."""
