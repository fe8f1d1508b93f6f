"""Lets one test cover both the blocking and the asyncio clients."""

import inspect

from sglang_scheduler import AsyncStream


class Blocking:
    """Gives an asyncio client or stream the blocking one's face, so that each test covers both."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        def call(*args, **kwargs):
            value = member(*args, **kwargs)
            if inspect.isawaitable(value):
                value = self._loop.run_until_complete(value)
            return Blocking(value, self._loop) if isinstance(value, AsyncStream) else value

        return call

    def __enter__(self):
        self.__aenter__()
        return self

    def __exit__(self, *exc_info):
        self.__aexit__(*exc_info)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None
