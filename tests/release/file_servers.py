"""An FTP and an SFTP server on loopback, each of which serves one folder to one user."""

import os
import posixpath
import socket
import threading
from contextlib import contextmanager, suppress

import paramiko
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

USER, PASSWORD = "user", "dummy-password"


@contextmanager
def _looping(turn):
    done = threading.Event()

    def loop():
        while not done.is_set():
            turn()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def ftp(root):
    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    Handler.authorizer.add_user(USER, PASSWORD, str(root), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, IOLoop())
    with server, _looping(lambda: server.serve_forever(0.01, blocking=False, handle_exit=False)):
        yield server.address[1]


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if (username, password) == (USER, PASSWORD) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def _status(operation):
    def answer(*arguments):
        try:
            result = operation(*arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        def inside(path):
            return root / posixpath.normpath(f"/{path}").lstrip("/")

        def attributes(path):
            return paramiko.SFTPAttributes.from_stat(path.stat(), path.name)

        def opened(path, flags, _):
            handle = paramiko.SFTPHandle(flags)
            file = inside(path).open("wb" if flags & os.O_WRONLY else "rb")
            handle.readfile = handle.writefile = file
            handle.stat = lambda: attributes(inside(path))
            return handle

        self.open = _status(opened)
        self.stat = self.lstat = _status(lambda path: attributes(inside(path)))
        self.list_folder = _status(lambda path: list(map(attributes, inside(path).iterdir())))
        self.mkdir = _status(lambda path, _: inside(path).mkdir())
        self.remove = _status(lambda path: inside(path).unlink())


@contextmanager
def sftp(root):
    key, sessions = paramiko.ECDSAKey.generate(), []

    def accept():
        with suppress(TimeoutError):
            sessions.append(session := paramiko.Transport(listener.accept()[0]))
            session.add_server_key(key)
            session.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, root)
            session.start_server(threading.Event(), _Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.01)
        with _looping(accept):
            yield listener.getsockname()[1]
    for session in sessions:
        session.close()
