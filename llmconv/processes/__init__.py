"""Child processes: one supervisor for all of them, and the conversation with a worker in another environment."""
