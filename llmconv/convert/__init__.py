"""The plan, the rewrites and repairs that shape it, and its writer. Nothing here names a target."""
