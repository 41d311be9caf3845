"""What a recorded method may turn out to be: one file for each operator."""
