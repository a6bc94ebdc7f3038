"""Maps each type that an interface can declare to the ScVal tags that its values have."""

from lumen_etl.contracts.spec import Definition, Enum, Interface, Record, Type
from lumen_etl.xdr import tags

TAGS: dict[str, int] = {
    **{name: getattr(tags, name.upper()) for name in ("bool", "void", "u32", "i32", "u64", "i64", "u128", "i128")},
    **{name: getattr(tags, name.upper()) for name in ("u256", "i256", "Timepoint", "Duration", "Error", "Bytes")},
    **{name: getattr(tags, name.upper()) for name in ("String", "Symbol", "Address", "Vec", "Map")},
    "BytesN": tags.BYTES,
    "MuxedAddress": tags.ADDRESS,
    "Tuple": tags.VEC,
}


def tags_of(interface: Interface, declared: Type) -> set[int]:
    """Returns the ScVal tags that a value of this type can have. An unknown type can have any."""
    if declared.kind in ("Option", "Result"):
        return {tags.VOID if declared.kind == "Option" else tags.ERROR, *tags_of(interface, declared.parts[0])}
    if declared.kind in TAGS:
        return {TAGS[declared.kind]}
    return set(map(_tag_of, interface.meanings(declared))) or set(range(tags.EXECUTABLE_TAG + 1))


def _tag_of(definition: Definition) -> int:
    """Returns the ScVal tag under which one of a contract's own types is stored."""
    if isinstance(definition, Enum):
        return tags.ERROR if definition.is_error else tags.U32
    return tags.MAP if isinstance(definition, Record) and not definition.is_tuple else tags.VEC
