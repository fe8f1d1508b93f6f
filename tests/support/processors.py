"""Logit processors for servers in other processes."""


def die(*_):
    raise SystemExit


def unchanged(*_):
    return None
