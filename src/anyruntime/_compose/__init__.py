"""Reading and checking Compose projects, through the Compose program. It needs no engine."""
