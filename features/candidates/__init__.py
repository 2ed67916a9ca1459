"""The sources of candidates: what each declares in a graph, and how it finds actions for a request."""
