"""Failures whose message is written for the user. Any other exception is a fault of ours."""


class Error(Exception):
    status = 500


class Invalid(Error):
    status = 400


class Forbidden(Error):
    status = 403


class NotFound(Error):
    status = 404


class NotAcceptable(Error):
    status = 406


class Conflict(Error):
    status = 409


class TooLarge(Error):
    status = 413


class UnsupportedMedia(Error):
    status = 415


class Unavailable(Error):
    """The database, the broker or another service did not answer."""

    status = 503


class NoPlace(Conflict):
    """A device cannot take the bind."""


class StillCleaning(NoPlace):
    """A device can take the bind as soon as its host has cleaned a released place."""


class ConfigError(Error):
    """A file or an option is wrong. The message is one line: the file, the setting, the cause."""
