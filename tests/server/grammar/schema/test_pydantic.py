"""The schemas that pydantic writes for its standard types."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
import zoneinfo
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import TypedDict

from sglang_ref_server.grammar import GrammarError
from sglang_ref_server.grammar.schema import accounted

from .outputs import compiled, samples, validator

Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green", "BLUE": "blue"})
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=0, le=9)] = 9


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"]


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Tree(BaseModel, extra="forbid"):
    kind: Literal["tree"]
    children: list[Annotated["Tree | Dog", Field(discriminator="kind")]]
    parent: "Tree | None" = None


class Point(NamedTuple):
    x: int
    y: bool = False


class Movie(TypedDict, total=False):
    title: str


@dataclasses.dataclass
class Span:
    start: datetime.date


def having(type, **constraints):
    return Annotated[type, Field(**constraints)]


def named(names):
    return [getattr(pydantic, name) for name in names.split()]


# The schema of each of these says all that pydantic checks.
EXACT = [
    *(None, bool, int, float, str, bytes, list, dict, tuple, Any, pathlib.Path, uuid.UUID),
    *(datetime.date, datetime.time, datetime.datetime, re.Pattern),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address),
    *(Colour, Level, Literal[1, "a", None], int | str | None, Cat, Dog, Cat | Dog, Tree),
    *(Point, Movie, Span, pydantic.RootModel[list[int]], having(Cat | Dog, discriminator="kind")),
    *(
        list[int],
        Sequence[str],
        collections.deque[int],
        tuple[int, str],
        tuple[int, ...],
        tuple[()],
    ),
    *(set[Colour], frozenset[bool], set[Literal["a", 2] | None], set[having(int, ge=1, le=8)]),
    *(having(set[int], max_length=1), having(set[Colour], min_length=2)),
    *(dict[str, int], collections.OrderedDict[str, int], collections.defaultdict[str, int]),
    *(collections.Counter[str], dict[Colour, int], dict[Literal["a", "b"], Cat]),
    *(dict[uuid.UUID, int], dict[datetime.date, int], dict[ipaddress.IPv4Address, int]),
    *(dict[having(str, min_length=2, max_length=300), int], dict[pathlib.Path, int]),
    *(having(dict[str, int], min_length=1, max_length=2), having(dict[Colour, int], min_length=2)),
    *(having(list[int], min_length=1, max_length=3), having(str, pattern="^a+b$", max_length=4)),
    *(having(int, gt=3, lt=99, multiple_of=7), having(float, ge=-1.5, lt=2, multiple_of=0.25)),
    *named("PositiveInt NegativeInt NonNegativeInt NonPositiveInt PositiveFloat NegativeFloat"),
    *named("NonNegativeFloat NonPositiveFloat StrictBool StrictInt StrictFloat StrictStr"),
    *named("StrictBytes SecretStr SecretBytes AwareDatetime JsonValue"),
]
# pydantic checks more of these than their schemas say, or says it with a format of its own.
LOOSE = [
    *(decimal.Decimal, having(decimal.Decimal, max_digits=5, decimal_places=2, gt=0)),
    *(fractions.Fraction, complex, datetime.timedelta, zoneinfo.ZoneInfo, pydantic.Json[int]),
    *(ipaddress.IPv4Network, ipaddress.IPv6Network, ipaddress.IPv4Interface),
    *(ipaddress.IPv6Interface, dict[int, int], dict[pydantic.AnyUrl, int]),
    *(dict[having(str, pattern="^a", max_length=3), int], having(bytes, max_length=3)),
    having(Cat | Dog | Fish, discriminator="kind"),
    *named("AnyUrl AnyHttpUrl HttpUrl FileUrl FtpUrl WebsocketUrl AnyWebsocketUrl PostgresDsn"),
    *named("CockroachDsn AmqpDsn RedisDsn MongoDsn KafkaDsn NatsDsn MySQLDsn MariaDBDsn"),
    *named("ClickHouseDsn SnowflakeDsn IPvAnyAddress IPvAnyInterface IPvAnyNetwork ImportString"),
    *named("UUID1 UUID3 UUID4 UUID5 UUID6 UUID7 UUID8 FilePath DirectoryPath NewPath SocketPath"),
    *named("PastDate FutureDate PastDatetime FutureDatetime NaiveDatetime ByteSize FiniteFloat"),
    *named("Base64Bytes Base64Str Base64UrlBytes Base64UrlStr"),
]
# EmailStr and NameEmail need a package that is not installed. These are their schemas.
EMAILS = [{"type": "string", "format": name} for name in ("email", "name-email")]
ENDLESS_ITEMS = "uniqueItems at # cannot be enforced: the items must come from a short list"
REFUSED = [
    *((each, ENDLESS_ITEMS) for each in (set, set[int], frozenset[str], set[tuple[bool, bool]])),
    (set[having(int, ge=0, le=99)], "uniqueItems at # cannot be enforced: the items can be chosen"),
]


def name(type):
    return re.sub(r"typing\.|Annotated|FieldInfo.*metadata=", "", str(type))[:70]


def valid_outputs(schema, count):
    with accounted() as work:
        texts = samples(compiled(schema), count)
    assert texts and not work.unenforced
    for text in texts:
        assert validator(schema).is_valid(json.loads(text)), text
    return texts


COUNTS = pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.slow)])


@COUNTS
@pytest.mark.filterwarnings("ignore::FutureWarning")  # `re` warns of sets that it may read anew.
@pytest.mark.parametrize("type", EXACT, ids=name)
def test_pydantic_takes_every_output(type, count):
    adapter = TypeAdapter(type)
    for text in valid_outputs(adapter.json_schema(), count):
        adapter.validate_json(text)


@COUNTS
@pytest.mark.parametrize("type", LOOSE + EMAILS, ids=name)
def test_every_output_fits_the_schema(type, count):
    valid_outputs(type if type in EMAILS else TypeAdapter(type).json_schema(), count)


@pytest.mark.parametrize(("type", "reason"), REFUSED, ids=name)
def test_what_cannot_be_enforced_is_refused(type, reason):
    with pytest.raises(GrammarError, match=reason):
        compiled(TypeAdapter(type).json_schema())


def test_a_dict_that_needs_two_free_keys_is_served_and_reported():
    with accounted() as work:
        texts = samples(
            compiled(TypeAdapter(having(dict[str, int], min_length=2)).json_schema()), 5
        )
    assert work.unenforced == ["minProperties at #, as a name may be repeated"]
    assert texts and all(len(json.loads(text, object_pairs_hook=list)) >= 2 for text in texts)
