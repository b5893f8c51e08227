"""A module or folder per framework. Each turns file headers into a `Snapshot`; nothing above knows a format."""
