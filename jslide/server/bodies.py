"""Requests' bodies. Routes parse their own, so that no Content-Type is needed, and no error quotes a row."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel


def described(body: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    """The `openapi_extra` of a route that takes this body."""
    schema = body.model_json_schema()
    parts = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            name = node.get("$ref", "").rpartition("/")[2]
            return {key: inlined(value) for key, value in parts.get(name, node).items()}
        return list(map(inlined, node)) if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {media_type: {"schema": inlined(schema)}}}}
