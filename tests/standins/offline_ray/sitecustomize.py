"""On the path of every process of a test's Ray cluster. Python code there can reach only loopback."""

import sys


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        raise PermissionError(f"a test may not reach {host}")


sys.addaudithook(_refuse_other_hosts)
