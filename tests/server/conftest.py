from functools import cache

import pytest


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """The folder of a causal model that runs through transformers."""
    from tests.support import foreign

    return cache(lambda kind: foreign.write_causal(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """The paths and the contents of certificates, by name."""
    import trustme

    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    own, stranger = authority.issue_cert("127.0.0.1"), trustme.CA().issue_cert("127.0.0.1")
    blobs = {"ca": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    blobs |= {"other_cert": stranger.cert_chain_pems[0], "other_key": stranger.private_key_pem}
    for name, blob in blobs.items():  # As Windows saves them.
        (folder / name).write_bytes(b"\xef\xbb\xbf" + blob.bytes().replace(b"\n", b"\r\n"))
    return {name: str(folder / name) for name in blobs}, {k: v.bytes() for k, v in blobs.items()}
