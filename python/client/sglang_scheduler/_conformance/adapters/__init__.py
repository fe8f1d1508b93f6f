"""The checker's own wire code: an adapter for each protocol.

None of it is shared with the client, because a judge must not share the client's mistakes. To check
another protocol, subclass `interface.Adapter` and list the class in `registry.py`.
"""
