"""Starts bubblewrap in a network of loopback alone, which a conversation's commands share, with a proxy for a way out.

bubblewrap can make such a network, but cannot join one. So this is run by path, as `network.py FOLDER BWRAP ARGS…`.
It only ever joins: on Ubuntu, AppArmor lets no program but bubblewrap make namespaces.
For as long as a sandbox has a process, a member stays in its network, and holds the lock on the file `FOLDER/PID`.
The next command joins any member. With the last of them the network goes, so nothing has to clean up.
"""

# pathlib takes longer to import than most commands take to run.
# ruff: noqa: PTH108, PTH118, PTH120, PTH123, PTH208

import fcntl
import json
import os
import select
import signal
import socket
import sys

JOB = "PERDURE_PROXY"
"""The variable that holds a `proxy.Job`. It may have the password of the user's proxy, so the command never gets it."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")
_MOST_LISTENERS = 253
"""As many descriptors as one message can carry."""


def main() -> None:
    folder, bwrap, *arguments = sys.argv[1:]
    ended, alive = os.pipe()
    to_proxy = _leave_a_proxy(ended, alive)
    turnstile = os.open(folder, os.O_RDONLY)
    fcntl.flock(turnstile, fcntl.LOCK_EX)
    members = (pid for pid in os.listdir(folder) if pid.isdigit() and is_locked(f"{folder}/{pid}"))
    if not any(_join(pid, f"{folder}/{pid}") for pid in members):
        _create(bwrap)
    _listen(to_proxy, json.loads(os.environ.pop(JOB))["forwarded"])
    _leave_a_member(folder, turnstile, ended, alive)
    os.set_inheritable(alive, True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(bwrap, [bwrap, "--sync-fd", str(alive), *arguments])


def is_locked(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _join(pid: str, lock: str | None = None) -> bool:
    try:
        spaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")]
    except OSError:
        return False
    if lock and not is_locked(lock):  # so the pid may by now have been another process's
        return False
    for space in spaces:
        _call("setns", space, 0)
    return True


def _create(bwrap: str) -> None:
    """Have bubblewrap make a network for a shell that tells its pid and waits, and join that."""
    (told, tells), (waits, done) = os.pipe(), os.pipe()
    argv = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "/bin/sh", "-c", "echo $$; read _"]
    maker = os.posix_spawn(
        bwrap, argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, waits, 0), (os.POSIX_SPAWN_DUP2, tells, 1)]
    )
    os.close(tells)
    pid = os.read(told, 100).decode(errors="replace").strip()
    has_joined = pid.isdigit() and _join(pid)
    os.close(done)
    os.waitpid(maker, 0)
    if not has_joined:
        raise OSError("bubblewrap made no network")


def _leave_a_proxy(ended: int, alive: int) -> socket.socket:
    """Fork a process that stays in this machine's network, and give the socket on which it takes its listeners.

    Most commands never connect, so it becomes `proxy.py` only once one does.
    """
    ours, theirs = socket.socketpair()
    if os.fork():
        theirs.close()
        return ours
    try:
        os.setsid()
        ours.close()
        os.close(alive)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        descriptors = [ended, *socket.recv_fds(theirs, 1, _MOST_LISTENERS)[1]]
        if select.select(descriptors, [], [])[0] != [ended]:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
            script = os.path.join(os.path.dirname(__file__), "proxy.py")
            os.execv(sys.executable, [sys.executable, "-I", "-S", script, *map(str, descriptors)])
    finally:
        os._exit(0)


def _listen(to_proxy: socket.socket, forwarded: dict[str, str]) -> None:
    """Listen in the sandbox's network on the proxy's behalf, and tell the command where."""
    listeners = [socket.create_server(("127.0.0.1", 0))]
    for port, name in forwarded.items():
        address, family = ("::1", socket.AF_INET6) if name == "::1" else ("127.0.0.1", socket.AF_INET)
        try:  # The proxy of a command that still runs may be listening there too.
            listeners.append(socket.create_server((address, int(port)), family=family, reuse_port=True))
        except OSError:
            continue  # one of the conversation's own servers has the port
    socket.send_fds(to_proxy, [b"."], [each.fileno() for each in listeners])
    os.environ.update(dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{listeners[0].getsockname()[1]}"))
    os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1,::1,0.0.0.0"))
    for each in (to_proxy, *listeners):
        each.close()


def _leave_a_member(folder: str, turnstile: int, ended: int, alive: int) -> None:
    """Fork a member that keeps the network alive until the sandbox has ended. It opens the turnstile."""
    if os.fork():
        return
    try:
        os.setsid()
        with open(f"{folder}/{os.getpid()}", "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for descriptor in (0, 1, 2, alive, turnstile):
                os.close(descriptor)
            os.read(ended, 1)
            os.unlink(file.name)
    finally:
        os._exit(0)


def _call(name: str, *arguments: int) -> None:
    import ctypes

    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"The sandbox could not be made: {error}")
