"""Between text and tokens: prompts, conversations and streams."""
