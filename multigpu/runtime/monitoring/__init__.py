"""What is recorded about running work, and how it is shown."""
