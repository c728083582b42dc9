"""One call of a map: its lanes, their context, and the Module state that they change."""
