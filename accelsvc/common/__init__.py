"""Options, request context, service start and stop, back-off, metrics."""
