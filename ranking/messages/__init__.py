"""The records on the wire and in logs, whatever their format."""
