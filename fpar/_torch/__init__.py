"""Every use of a private torch name, each with its reason."""
