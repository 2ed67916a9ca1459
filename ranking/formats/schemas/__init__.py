"""Avro, Protobuf and JSON Schema in Confluent's framing: a zero byte, a schema's id, and the payload."""
