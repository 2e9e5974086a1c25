"""The `latentcode` process: Ctrl-C, other libraries' messages and a fast exit. `cli.main` runs the command."""

import atexit
import os
import sys

_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as shells report it


def main() -> None:
    """Run the command in `sys.argv`, and end the process with its exit status."""
    exit_status = 1
    is_interrupted = False

    def handle_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    # Registered first, so that it runs after threads have ended and after every other exit handler.
    atexit.register(lambda: _exit_without_teardown(exit_status))
    try:
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores SIGINT
            signal.signal(signal.SIGINT, handle_interrupt)
        _configure_libraries()
        from latentcode.cli import main as run_command

        run_command()
        exit_status = 0
    except SystemExit as error:
        if isinstance(error.code, str):
            raise
        exit_status = error.code or 0
    except BaseException as error:
        # An extension module that is interrupted while it loads raises ImportError or RuntimeError instead.
        if not (is_interrupted or isinstance(error, KeyboardInterrupt)):
            raise
        exit_status = _INTERRUPTED_STATUS
    sys.exit(exit_status)


def _configure_libraries() -> None:
    """Hide other libraries' warnings and, off a terminal, their progress bars. The user's own settings win."""
    import gc
    import logging
    import warnings

    gc.set_threshold(20_000)  # importing torch allocates a million objects, and each collection traverses them
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    if logging.lastResort:
        logging.lastResort.setLevel(logging.ERROR)


def _exit_without_teardown(exit_status: int) -> None:
    """Skip the interpreter's teardown, which takes about a second once torch is imported."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except OSError as error:
        exit_status = exit_status or 1
        if not isinstance(error, BrokenPipeError):
            os.write(2, f"Error: standard output could not be written ({error.strerror}).\n".encode())
    finally:
        os._exit(exit_status)


if __name__ == "__main__":
    main()
