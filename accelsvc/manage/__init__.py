"""What accelsvc-manage does."""
