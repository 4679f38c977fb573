"""How an option is declared: as an attrs field that knows its check and how ranks compare it.

``options.py`` has the declarations themselves.
"""

import enum
from collections.abc import Callable
from typing import Any

import attrs

# A check takes the user's value and the option's name. It returns the value in the form that pglife
# uses, or raises a `UsageError`. It must accept its own result, since `attrs.evolve` checks again.
Check = Callable[[Any, str], Any]


class Compare(enum.Enum):
    """What the ranks that enter a stage must agree on, for one option."""

    VALUE = enum.auto()
    # All ranks give the option or none does, but their values may differ.
    PRESENCE = enum.auto()
    NOTHING = enum.auto()


@attrs.frozen(kw_only=True)
class Declaration:
    """How one option is checked, compared between ranks, and shown."""

    check: Check | None = None
    compare: Compare = Compare.VALUE
    # This writes the checked value as text. Ranks compare that text, so it must be the same in
    # every process for equal values.
    show: Callable[[Any], str] = repr
    # This names another option, without which this one has no effect and is not compared.
    only_with: str | None = None
    # A leading field says what is run, as a stage's name does. `Request.describe` writes those
    # first, in a form of their own.
    is_leading: bool = False


def option(
    default: object,
    check: Check | None = None,
    *,
    compare: Compare = Compare.VALUE,
    show: Callable[[Any], str] = repr,
    only_with: str | None = None,
    is_leading: bool = False,
) -> Any:
    """Return the attrs field for an option. ``Declaration`` explains the arguments."""
    declaration = Declaration(
        check=check, compare=compare, show=show, only_with=only_with, is_leading=is_leading
    )
    return attrs.field(default=default, metadata={Declaration: declaration})


def declaration_of(field: "attrs.Attribute[Any]") -> Declaration:
    """Return the field's declaration. A plain field has no check, and is compared by value."""
    declaration: Declaration = field.metadata.get(Declaration, Declaration())
    return declaration


def with_checks(cls: type, fields: "list[attrs.Attribute[Any]]") -> "list[attrs.Attribute[Any]]":
    """Make each field's check its converter. This is a ``field_transformer`` for attrs."""
    return [_with_check(field) for field in fields]


def _with_check(field: "attrs.Attribute[Any]") -> "attrs.Attribute[Any]":
    check = declaration_of(field).check
    if check is None:
        return field

    def convert(value: object) -> object:
        if value is None and field.default is None:
            return None
        return check(value, field.name)

    return field.evolve(converter=convert)
