"""The walk over a message's bytes, beside protobuf's own parser."""

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from sglang_scheduler._protobuf_fields import LENGTH_DELIMITED, walk

# These are a number of two bytes, a double, a long string, a float and an empty string.
MESSAGE = b"\x08\xac\x02\x1112345678\x1a\xc8\x01" + b"a" * 200 + b"\x251234\xc2\x3e\x00"


def parsed(data):
    return [
        (each.field_number, each.wire_type, each.wire_type == LENGTH_DELIMITED and each.data)
        for each in UnknownFieldSet(Empty.FromString(data))
    ]


def walked(data):
    return [
        (number, wire_type, wire_type == LENGTH_DELIMITED and data[start:end])
        for number, wire_type, _, start, end in walk(data)
    ]


def test_each_start_of_a_message_is_read_or_refused_as_protobuf_does():
    whole = 0
    for data in [b"\x00\x01", *(MESSAGE[:end] for end in range(len(MESSAGE) + 1))]:
        try:
            expected = parsed(data)
        except DecodeError:
            with pytest.raises(ValueError, match="has no"):
                walked(data)
        else:
            assert walked(data) == expected
            whole += 1
    assert whole == 6


def test_a_group_hides_no_field_after_it():
    data = b"\x0b\x0c\x12\x01a"
    assert walked(data)[-1] == parsed(data)[-1] == (2, LENGTH_DELIMITED, b"a")
