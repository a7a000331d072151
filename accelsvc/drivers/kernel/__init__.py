"""Reading the kernel's interfaces. Nothing here knows of rules, offers or vendors."""
