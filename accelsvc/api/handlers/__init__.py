"""One module for each subject: what its requests may say, what they do, and what they show."""
