"""What several drivers do alike, for any vendor."""
