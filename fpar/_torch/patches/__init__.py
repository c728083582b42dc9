"""Every patch that fpar makes to torch. `setup` checks and installs them before the first map."""
