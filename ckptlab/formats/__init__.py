"""A reader per framework, which turns file headers into a `Snapshot`; the writers; and what they share."""
