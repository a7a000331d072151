"""Options, request context, service start and stop, metrics."""
