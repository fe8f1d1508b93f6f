"""The only code that waits on a socket, once for threads and once for asyncio."""
