"""The dataset's way to a fresh worker. `payload.pack` sends, and `payload.Contents` receives."""
