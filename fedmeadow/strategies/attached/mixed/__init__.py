"""Methods that run a user's whole networks, on attached nodes that may each have another one."""
