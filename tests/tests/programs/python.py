"""Uses TLS between two threads, SQLite, and a child process."""

import socket
import sqlite3
import ssl
import subprocess
import tempfile
import threading


def serve(end: socket.socket, identity: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity)
    with context.wrap_socket(end, server_side=True) as stream:
        stream.sendall(stream.recv(5))


with tempfile.TemporaryDirectory() as folder:
    pem = f"{folder}/identity.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=veil -keyout"
    subprocess.run([*request.split(), pem, "-out", pem], check=True, capture_output=True)
    ours, theirs = socket.socketpair()
    server = threading.Thread(target=serve, args=(theirs, pem))
    server.start()
    with ssl.create_default_context(cafile=pem).wrap_socket(ours, server_hostname="veil") as tls:
        tls.sendall(b"hello")
        print(tls.version(), tls.recv(5))
    server.join()

    database = sqlite3.connect(f"{folder}/db")
    database.execute("create table t(n)")
    database.executemany("insert into t values (?)", [(n,) for n in range(100)])
    database.commit()
    print(database.execute("select sum(n) from t").fetchall())

print(subprocess.check_output("echo child | cat", shell=True, text=True), end="")
