"""Where output goes: a local folder, or an object store. Either way it is whole or absent."""
