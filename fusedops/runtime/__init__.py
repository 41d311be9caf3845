"""Makes torch operators out of a library and its declarations."""
