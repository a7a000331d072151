"""The id of the request that this thread is serving, for logs and for calls to other services."""

from oslo_context import context


def request_id() -> str | None:
    current = context.get_current()
    return current.global_id if current else None


def resume(original_request_id: str | None) -> None:
    """Go on, in this thread, with work that a request left in the database."""
    context.RequestContext(global_request_id=original_request_id)
