"""Stored times are naive UTC."""

from datetime import UTC, datetime, timedelta


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def after(seconds: float) -> datetime:
    return now() + timedelta(seconds=seconds)


def text(time: datetime) -> str:
    return time.isoformat() + "+00:00"
