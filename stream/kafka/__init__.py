"""The Kafka clients: the consumer of requests, the producer of outputs, and the reader of all topics."""
