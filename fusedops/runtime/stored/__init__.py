"""The formats and names that users' files hold, which every later release must read."""
