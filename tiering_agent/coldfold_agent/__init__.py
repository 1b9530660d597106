"""The agent: everything that reads source files or needs a key."""
