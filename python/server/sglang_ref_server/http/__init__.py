"""The HTTP front end: SGLang's routes as translations to and from the worker.

Only `listener.py` and `exchange.py` know aiohttp.
"""
