"""What turns a request into a response."""
