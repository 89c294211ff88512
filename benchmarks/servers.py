"""A loopback HTTP server with a delay, in a process of its own. It serves files, or else the path's number."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def serving(delay: float, folder: str = "") -> Iterator[int]:
    """Gives its port."""
    line = [sys.executable, __file__, str(delay), folder]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stdin=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


async def _serve(delay: float, folder: str) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                name = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().lstrip("/")
                await asyncio.sleep(delay)
                path = Path(folder, name)
                if not folder:
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(name), name.encode()))
                elif ".." in name or not path.is_file():
                    writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                else:
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % path.stat().st_size)
                    with path.open("rb") as file:
                        await asyncio.get_running_loop().sendfile(writer.transport, file)

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # ends with the benchmark


if __name__ == "__main__":
    asyncio.run(_serve(float(sys.argv[1]), sys.argv[2]))
