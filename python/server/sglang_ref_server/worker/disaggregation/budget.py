"""Bounds the KV that waits outside the pool."""

import asyncio


class Budget:
    """Grants tokens in order of asking, on the event loop. Nobody may ask for more than all."""

    def __init__(self, tokens: int) -> None:
        self.free = tokens
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    async def take(self, tokens: int) -> None:
        async with self._turn:
            while self.free < tokens:
                self._returned.clear()
                await self._returned.wait()
            self.free -= tokens

    def give_back(self, tokens: int) -> None:
        self.free += tokens
        self._returned.set()


class Share:
    """One request's part of a budget. Ending it twice is harmless."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._tokens = budget, 0

    async def take(self, tokens: int) -> None:
        await self._budget.take(tokens)
        self._tokens = tokens

    def end(self) -> None:
        self._budget.give_back(self._tokens)
        self._tokens = 0
