"""The order and number of an object's members and of an array's items, in any style."""

from collections.abc import Callable, Collection
from typing import Any

from ..lark import GrammarError
from ..tree import nodes, ranges
from ..tree.nodes import EMPTY, NEVER, Node
from ..tree.ranges import Ranges
from .branches import Branch

# This writes a member from its schema and its name. Without a name, it is any that is not listed.
Member = Callable[[str | None, Any], Node]


def of_object(
    branch: Branch, member: Member, separator: Node, *, any_order: bool
) -> tuple[Node, bool]:
    """Return the lists of one or more members, and whether the object may also be empty."""
    if branch.get("patternProperties"):
        raise GrammarError("patternProperties is not supported with this style or these options")
    required, names = set(branch.get("required", ())), branch.get("properties", {})
    least, most = branch.get("minProperties", 0), branch.get("maxProperties")
    rest = branch.get("additionalProperties", True)
    other = NEVER if rest is False else member(None, rest)
    members = {name: member(name, schema) for name, schema in names.items()}
    may_be_empty = not required and not least
    if any_order or not names:
        any_member = nodes.choice([*members.values(), other])
        return nodes.repeat(any_member, max(least, len(required), 1), most, separator), may_be_empty
    # Where a prepared schema counts the members, it requires all that it lists.
    others = nodes.repeat(other, max(least - len(names), 1), most and most - len(names), separator)
    if least > len(names):
        listed = (nodes.sequence(each, separator) for each in members.values())
        return nodes.sequence(*listed, others), False
    some: Node = NEVER
    may_open = True
    for name, each in [*members.items(), (None, others)]:
        later = nodes.sequence(separator, each)
        after = nodes.sequence(some, later if name in required else nodes.optional(later))
        some = nodes.choice([after, each if may_open else NEVER])
        may_open = may_open and name not in required
    return some, may_be_empty


def of_array(branch: Branch, item: Callable[[Any], Node], separator: Node) -> tuple[Node, bool]:
    """Return the lists of one or more items, and whether the array may also be empty."""
    prefix, rest = branch.get("prefixItems", []), branch.get("items", True)
    least, most = branch.get("minItems", 0), branch.get("maxItems")
    prefix = prefix[:most]
    left = most and most - len(prefix)
    some = nodes.repeat(item(rest), max(least - len(prefix), 1), left, separator)
    for at, schema in reversed(list(enumerate(prefix, 1))):
        more = nodes.sequence(separator, some)
        some = nodes.sequence(item(schema), more if at < least else nodes.optional(more))
    return some, not least


def other_name(taken: Collection[str], first: Ranges, later: Ranges) -> Node:
    """Return the names made of these characters, but for the empty one and those `taken`."""
    tail = nodes.repeat(nodes.characters(later))

    def after(endings: Collection[str], allowed: Ranges) -> Node:
        heads = sorted({each[0] for each in endings if each})
        options = [
            nodes.sequence(nodes.characters(ranges.without(allowed, ranges.of(heads))), tail)
        ]
        for head in heads:
            if not ranges.without(ranges.of(head), allowed):
                rests = {each[1:] for each in endings if each.startswith(head)}
                options.append(nodes.sequence(head, after(rests, later)))
        return nodes.choice([*options, NEVER if "" in endings else EMPTY])

    return after({"", *taken}, first)
