"""What an operator is made of, and the way from a call to its kernel or formula."""
