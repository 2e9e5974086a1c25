"""The code that runs inside the interpreter under test.

That interpreter may be Python 3.10 with none of our dependencies, so these modules import only the
standard library, `landlock` (loaded by path) and each other.

A warm supervisor forks a confined child for each program and, where values are returned, a verifier to read them.
Only the verifier opens the expected values, so they are not even in the program's memory.
"""
