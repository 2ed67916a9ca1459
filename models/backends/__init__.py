"""The model libraries, each behind the `ModelBackend` interface."""
