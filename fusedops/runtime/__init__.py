"""Makes torch operators out of a library and its declarations.

Each group imports only those before it: stored, calling, autograd, loading.
"""
