"""The families that ship with ckptlab. Every TOML file in this folder is one, or a base that others extend."""
