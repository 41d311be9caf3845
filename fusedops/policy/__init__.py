"""When a kernel may run in place of torch's code, and when it pays."""
