"""The host end of the channel, and the base class for backends that use it."""
