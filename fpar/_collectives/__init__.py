"""The functions with which lanes communicate from inside a map."""
