"""What the tests share: cheap real jobs, leak checks and small models."""
