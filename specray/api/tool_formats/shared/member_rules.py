"""Writes rules for an object's members in any order, since templates differ in theirs."""

from collections.abc import Callable
from typing import Any

from specray.api.lark import Lark, literal, one_of
from specray.api.schemas import Schema
from specray.api.tool_formats.shared.shapes import Shape, Variant
from specray.api.tool_formats.shared.string_rules import searching, strings_of

_MAX_TRACKED = 64  # the bits in the parameter of one of llguidance's rules
# No character of any format's markup, and nothing at either end that a reader strips.
_KEY_EDGE = r"""[^\s\x00-\x1f<>:,{}\[\]"']"""
_OTHER_KEY = rf"/{_KEY_EDGE}([^\x00-\x1f<>:,{{}}\[\]]*{_KEY_EDGE})?/"


def object_variants(schema: dict[str, Any]) -> list[Variant]:
    """Empty if llguidance refuses the schema. The caller then hands it on, to be told why."""
    variants = Shape(schema, [schema]).variants if Schema(schema).is_exact else []
    return [each for each in variants if "object" in each.types]


def members_rule(
    lark: Lark,
    variant: Variant,
    named_rule: Callable[[str, Shape], str],
    other_rule: Callable[[str, Shape], str],
    comma: str = "",
) -> str:
    """A member's rule comes from its key if the schema names it, or else from a terminal."""
    required = [lark.rule(named_rule(key, variant.member(key))) for key in variant.required]
    shapes = {key: variant.member(key) for key in variant.optional}
    optional = [lark.rule(named_rule(key, each)) for key, each in shapes.items() if each.variants]
    others = [lark.rule(other_rule(*each)) for each in _other_members(lark, variant)]

    # Each tracked member has a bit, which is set once it is written. Where the bits run out,
    # required members come first, in order, and optional ones may be repeated.
    leading, required = required[:-_MAX_TRACKED], required[-_MAX_TRACKED:]
    tracked, untracked = (required + optional)[:_MAX_TRACKED], (required + optional)[_MAX_TRACKED:]
    # Keys that the schema merely tolerates come last, so that a model cannot misname a needed one.
    invites_others = variant.get("additionalProperties") or variant.get("patternProperties")
    if invites_others or not required:
        untracked, others = untracked + others, []

    def repeat(members: list[str]) -> str:
        return lark.rule(f"({comma} {one_of(members)})*") if members else '""'

    after = repeat(untracked)
    if tracked:
        rest, step = lark.declare(), lark.declare()
        steps = [f"{repeat(others)} %if is_ones([0:{len(required)}])" if required else '""']
        for bit, member in enumerate(tracked):
            steps.append(f"{comma} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        lark.define(step, " | ".join(steps), "::_")
        lark.define(rest, f"{after} {step}::_", "::_")
        after = f"{rest}::0x0"
    if leading:
        return lark.rule(f"{f' {comma} '.join(leading)} {after}")
    firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(tracked)]
    firsts += [f"{member} {after}" for member in untracked]
    if not (required or any(variant.get("minProperties"))):
        firsts.append('""')
    return lark.rule(" | ".join(firsts) or '""')


def _other_members(lark: Lark, variant: Variant) -> list[tuple[str, Shape]]:
    """The keys that the schema does not name, as terminals, and the shapes of their values."""
    limits = [_OTHER_KEY]
    if named := variant.required + variant.optional:
        limits.append(f"~{one_of(map(literal, named))}")
    if names := variant.get("propertyNames"):
        variants = [each for each in variant.shape(names).variants if "string" in each.types]
        if not variants:
            return []
        limits.append(one_of(map(strings_of, variants)))
    patterns = [each for group in variant.get("patternProperties", dict) for each in group]
    groups = [([searching(each)], [each]) for each in patterns]
    groups.append(([f"~{searching(each)}" for each in patterns], []))
    members = [(limits + keys, variant.member_matching(matched)) for keys, matched in groups]
    return [(lark.terminal(" & ".join(keys)), shape) for keys, shape in members if shape.variants]
