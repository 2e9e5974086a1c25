"""The seccomp filter: the system calls that a program may make. All others fail."""

import errno
import fcntl
import os
import signal
import socket
import termios
from typing import Any

from latentcode.sandbox.memory_file import open_memory_file
from latentcode.sandbox.runtime.metadata import METADATA_SYSCALLS

# Landlock decides which paths the file calls may touch.
_ALLOWED = """
read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range dup dup2 dup3
pipe pipe2 sendfile copy_file_range fsync fdatasync ftruncate flock fadvise64 creat umask
stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents
getdents64 getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat
symlink symlinkat mknod mknodat
brk mmap munmap mremap mprotect madvise msync mincore membarrier get_mempolicy mbind
execve exit exit_group wait4 waitid arch_prctl set_tid_address set_robust_list rseq futex futex_waitv
restart_syscall sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max
sched_get_priority_min getcpu getpriority
getpid getppid gettid getpgid getpgrp getsid getuid geteuid getgid getegid getgroups getresuid getresgid
getrlimit setrlimit getrusage times sysinfo uname getrandom
rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
alarm getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time
poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd eventfd2
sendto sendmsg recvfrom recvmsg shutdown getsockname getpeername getsockopt
"""
# Landlock does not cover these predecessors of `utimensat`. They report success and do nothing.
_IGNORED = "utime utimes futimesat"
_UNSUPPORTED = "listxattr llistxattr flistxattr getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr"
_MISSING = (
    "clone3 openat2 fchmodat2 pidfd_open"  # the C library and Python then fall back on calls that can be filtered
)
_SUPERVISED = "clone fork vfork kill tgkill"  # the supervisor is asked each time
_IOCTLS = ("TCGETS", "TIOCGWINSZ", "FIONBIO", "FIONREAD", "FIOCLEX", "FIONCLEX")
# Not F_SETOWN, which would send a signal to another process.
_FCNTLS = ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL", "F_GETLK", "F_SETLK", "F_SETLKW")


def compile_filter() -> dict[str, Any]:
    """Return the filter as hexadecimal BPF, and the numbers of the system calls that the supervisor handles."""
    import pyseccomp as seccomp
    from landlock import landlock_abi_version

    def resolve_syscall(name: str) -> int:
        return seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for action, names in (
        (seccomp.ALLOW, _ALLOWED),
        (seccomp.ERRNO(0), _IGNORED),
        (seccomp.ERRNO(errno.ENOTSUP), _UNSUPPORTED),
        (seccomp.ERRNO(errno.ENOSYS), _MISSING),
        (seccomp.NOTIFY, _SUPERVISED),
        (seccomp.NOTIFY, " ".join(METADATA_SYSCALLS)),
        (seccomp.ALLOW, "truncate" if landlock_abi_version() >= 3 else ""),  # Landlock covers it from Linux 6.2
    ):
        for name in names.split():
            if resolve_syscall(name) >= 0:  # not every architecture has every call
                rules.add_rule(action, name)

    def allow_with_argument(name: str, index: int, value: int, mask: int = 0xFFFFFFFF) -> None:
        if resolve_syscall(name) >= 0:
            rules.add_rule(seccomp.ALLOW, name, seccomp.Arg(index, seccomp.MASKED_EQ, mask, value))

    for name, index in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets a read-only open truncate the file.
        allow_with_argument(name, index, 0, mask=os.O_TRUNC)
        allow_with_argument(name, index, os.O_WRONLY, mask=os.O_ACCMODE)
        allow_with_argument(name, index, os.O_RDWR, mask=os.O_ACCMODE)
    for request in _IOCTLS:
        allow_with_argument("ioctl", 1, getattr(termios, request))
    for command in _FCNTLS:
        allow_with_argument("fcntl", 1, getattr(fcntl, command))
    for action, operator in ((seccomp.ALLOW, seccomp.NE), (seccomp.NOTIFY, seccomp.EQ)):
        rules.add_rule(action, "rt_sigaction", seccomp.Arg(0, operator, signal.SIGCHLD))
    allow_with_argument("prlimit64", 0, 0)  # its own limits only
    # For asyncio, and for spawning a process in Rust. Unlike a datagram socket, these reach only their peer.
    for socket_type in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        allow_with_argument("socketpair", 1, socket_type, mask=0xF)

    with open_memory_file() as exported:
        rules.export_bpf(exported)
        exported.seek(0)
        recognized = ("seccomp", "clone", "kill", "tgkill", "rt_sigaction", *METADATA_SYSCALLS)
        syscalls = {name: resolve_syscall(name) for name in recognized}
        return {"filter": exported.read().hex(), "syscalls": syscalls}
