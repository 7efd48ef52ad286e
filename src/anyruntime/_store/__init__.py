"""Images, unpacked into layers on this machine, for backends that have no engine."""
