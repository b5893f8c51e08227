"""Every TOML file here is a family."""
