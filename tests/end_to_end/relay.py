"""relay.py SOCKET HOST PORT: passes connections from a Unix socket, which any namespace can reach, to TCP."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main(socket, host, port):
    async def relay(reader, writer):
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_unix_server(relay, socket)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
