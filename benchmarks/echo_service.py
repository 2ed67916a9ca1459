"""The floor for transport: sends each request back, with the worker's own client settings."""

from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings


def main() -> None:
    settings = Settings.resolve()
    kafka, responses = Kafka(settings), settings.topic("responses")
    consumer, producer = kafka.consumer(**{"group.id": settings.prefix}), kafka.producer()
    consumer.subscribe([settings.topic("requests")])
    while True:
        message = consumer.poll(1)
        if message is not None and not message.error():
            producer.produce(responses, message.value(), message.key())
            producer.poll(0)


if __name__ == "__main__":
    main()
