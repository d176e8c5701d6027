"""Finds a `oneOf` whose branches exclude each other."""

from slotwise.text.schema.tree import Schema, target_of


def settle_one_of(node: Schema, root: Schema) -> None:
    """Branches that exclude each other make it an anyOf. llguidance cannot see that past a $ref."""
    if "oneOf" not in node or "anyOf" in node:
        return
    branches = [target_of(each, root) for each in node["oneOf"] if isinstance(each, dict)]
    if len(branches) < len(node["oneOf"]) or not all(isinstance(b, dict) for b in branches):
        return
    kinds = [branch.get("type") for branch in branches]
    others = ["number" if kind == "integer" else kind for kind in kinds if kind != "object"]
    if not all(isinstance(kind, str) for kind in kinds) or len(set(others)) < len(others):
        return
    objects = [branch for branch in branches if branch["type"] == "object"]
    if len(objects) > 1:
        tags = (tag for tag in objects[0].get("properties", {}) if _tells_apart(tag, objects))
        if (tag := next(tags, None)) is None:
            return
        for branch in objects:
            branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
    node["anyOf"] = node.pop("oneOf")


def _tells_apart(tag: str, objects: list[Schema]) -> bool:
    values: list[object] = []
    for branch in objects:
        field = branch.get("properties", {}).get(tag)
        if not isinstance(field, dict) or field.keys().isdisjoint(("const", "enum")):
            return False
        values += [field["const"]] if "const" in field else field["enum"]
    return all(isinstance(each, str | int) for each in values) and len(set(values)) == len(values)
