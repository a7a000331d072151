"""The versioned wire format, wake-ups and notifications."""
