"""The OpenAPI document, made from the route table and the handlers' types."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec
import webob

from accelsvc.api import policy, versions
from accelsvc.api.responses import JSON, Failure, Fault
from accelsvc.api.route import Route

_SCHEMAS = "#/components/schemas/{name}"


def document(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = list({shape: None for r in routes for shape in (r.query, r.body, r.response) if _is_json(shape)})
    shapes += [Failure, Fault]
    listed, components = msgspec.json.schema_components(shapes, ref_template=_SCHEMAS)
    schemas = dict(zip(shapes, listed, strict=True))
    components["Failure"]["properties"]["error_message"] |= {"contentMediaType": JSON, "contentSchema": schemas[Fault]}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    token = {"type": "apiKey", "in": "header", "name": "X-Auth-Token"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "OpenStack Accelerator API", "version": versions.text(versions.MAX)},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": token}},
    }


def _is_json(shape: object) -> bool:
    return shape not in (None, type(None), webob.Response)


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    def content(shape: object) -> dict[str, Any]:
        return {"content": {JSON: {"schema": schemas[shape]}}} if _is_json(shape) else {}

    offered = [f"{versions.SERVICE} {versions.text(version)}" for version in range(route.since, versions.MAX + 1)]
    parameters = [
        {
            "name": versions.HEADER,
            "in": "header",
            "required": route.since > versions.MIN,
            "schema": {"enum": offered},
        },
        *({"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in route.names),
    ]
    if route.query:
        query = components[route.query.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    operation: dict[str, Any] = {
        "summary": inspect.getdoc(route.handler),
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": "Done"} | content(route.response),
            "default": {"description": "Failed"} | content(Failure),
        },
    }
    if route.body:
        operation["requestBody"] = {"required": route.needs_body} | content(route.body)
    if route.rule:
        operation |= {"security": [{"token": []}], "x-policy": policy.PREFIX + route.rule}
    return operation
