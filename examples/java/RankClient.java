import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Sends JSON requests, and matches each with its first response. Thread-safe. It needs only kafka-clients. */
public final class RankClient implements AutoCloseable {
    private static final String CORRELATION = "kafka_correlationId";

    private final Map<String, CompletableFuture<String>> waiting = new ConcurrentHashMap<>();
    private final KafkaProducer<String, String> producer;
    private final KafkaConsumer<String, String> consumer;
    private final Thread reader = new Thread(this::read, "rank-client");
    private final TopicPartition replies;
    private final String requests;

    public RankClient(String brokers, String prefix) {
        consumer = new KafkaConsumer<>(
            Map.of("bootstrap.servers", brokers, "allow.auto.create.topics", false),
            new StringDeserializer(), new StringDeserializer());
        int partitions = consumer.partitionsFor(prefix + ".responses").size();
        if (partitions == 0) {
            consumer.close();
            throw new IllegalStateException("there is no topic " + prefix + ".responses: start a worker first");
        }
        replies = new TopicPartition(prefix + ".responses", ThreadLocalRandom.current().nextInt(partitions));
        consumer.assign(List.of(replies));
        // A fixed offset: seekToEnd looks the end up later, and a quick response would be missed.
        consumer.seek(replies, consumer.endOffsets(List.of(replies)).get(replies));
        producer = new KafkaProducer<>(
            Map.of("bootstrap.servers", brokers, "linger.ms", 0), new StringSerializer(), new StringSerializer());
        requests = prefix + ".requests";
        reader.start();
    }

    public CompletableFuture<String> rank(String json, Duration timeout) {
        var token = UUID.randomUUID().toString();
        var response = new CompletableFuture<String>().orTimeout(timeout.toMillis(), TimeUnit.MILLISECONDS);
        waiting.put(token, response);
        response.whenComplete((value, error) -> waiting.remove(token));

        var record = new ProducerRecord<>(requests, token, json);
        record.headers().add(CORRELATION, token.getBytes(UTF_8));
        record.headers().add("kafka_replyPartition", ByteBuffer.allocate(4).putInt(replies.partition()).array());
        producer.send(record, (metadata, error) -> {
            if (error != null) response.completeExceptionally(error);
        });
        return response;
    }

    private void read() {
        try (consumer) {
            while (true) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    var token = record.headers().lastHeader(CORRELATION);
                    if (token == null || token.value() == null) continue;
                    var response = waiting.get(new String(token.value(), UTF_8));
                    if (response != null) response.complete(record.value());
                }
            }
        } catch (WakeupException closed) {
            waiting.values().forEach(response -> response.cancel(false));
        }
    }

    @Override
    public void close() throws InterruptedException {
        producer.close();
        consumer.wakeup();
        reader.join();
    }

    /** Arguments: BROKERS PREFIX. Prints the response to each line of standard input. */
    public static void main(String[] arguments) throws Exception {
        var out = new PrintStream(System.out, true, UTF_8);
        try (var client = new RankClient(arguments[0], arguments[1])) {
            var lines = new BufferedReader(new InputStreamReader(System.in, UTF_8)).lines();
            var sent = lines.filter(line -> !line.isBlank()).map(line -> client.rank(line, Duration.ofSeconds(30))).toList();
            for (var response : sent) out.println(response.get());
        }
    }
}
