"""Text and addresses as Office Open XML spells them."""

import re

DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
SCHEMAS = "http://schemas.openxmlformats.org"
SPREADSHEET = f"{SCHEMAS}/spreadsheetml/2006/main"
RELATIONSHIPS = f"{SCHEMAS}/officeDocument/2006/relationships"

_LONGEST_TEXT = 32_767

# What XML cannot hold or would change, and an underscore that would be taken for the start of such a code.
_NEEDS_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def escape(text: str) -> str:
    """Any text, in a form that a spreadsheet reads back unchanged."""
    text = _NEEDS_CODE.sub(lambda match: f"_x{ord(match[0]):04X}_", text[:_LONGEST_TEXT])
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")


def letters(column: int) -> str:
    """The name of a column, counted from 0: A, B, ..., Z, AA."""
    rest, last = divmod(column, 26)
    return (letters(rest - 1) if rest else "") + chr(ord("A") + last)


def address(row: int, column: int) -> str:
    """The name of a cell, both counted from 0."""
    return f"{letters(column)}{row + 1}"


def relationships(targets: list[tuple[str, str]]) -> str:
    """A part's links as (type, path). Their ids are rId1, rId2 and so on."""
    links = "".join(
        f'<Relationship Id="rId{number}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets, 1)
    )
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{links}</Relationships>'
