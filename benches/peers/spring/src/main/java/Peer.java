import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.URI;
import java.time.Instant;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.BatchMessageListener;
import org.springframework.kafka.listener.ConcurrentMessageListenerContainer;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.MessageListener;
import org.springframework.kafka.support.serializer.JacksonJsonDeserializer;
import org.springframework.kafka.support.serializer.JacksonJsonSerializer;
import org.springframework.util.backoff.FixedBackOff;
import tools.jackson.databind.PropertyNamingStrategies;
import tools.jackson.databind.json.JsonMapper;

/** Runs one benchmark job with Spring for Apache Kafka. */
public final class Peer {
  record Reading(int number, String text) {}

  private static final int KEYS = 1000;
  private static final int PARTITIONS = 6;

  private final Job job;
  private final String servers;
  private final Tally tally;
  private final KafkaTemplate<String, Reading> template;
  private final AtomicIntegerArray handledOfKey = new AtomicIntegerArray(KEYS);

  private Peer(Job job) {
    this.job = job;
    servers = URI.create(job.url()).getAuthority();
    tally = new Tally(job);
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", servers,
            "enable.idempotence", true,
            "acks", "all",
            "linger.ms", job.is("latency") ? 0 : 5,
            "batch.size", job.is("latency") ? 16_384 : 65_536);
    var json = new JacksonJsonSerializer<Reading>().noTypeInfo();
    template =
        new KafkaTemplate<>(new DefaultKafkaProducerFactory<>(settings, new StringSerializer(), json));
  }

  private static void fail(Object cause) {
    System.err.println(cause);
    Runtime.getRuntime().halt(1);
  }

  /** Ends when all are confirmed. With a start time, it keeps to the job's rate. */
  private void publish(int from, int to, Long start) throws InterruptedException {
    String text = "x".repeat(job.payloadBytes() - "{'number':100000,'text':''}".length());
    String topic = job.name("readings");
    var unconfirmed = new CountDownLatch(to - from);
    var random = ThreadLocalRandom.current();
    for (int number = from; number < to; number++) {
      while (start != null && job.due(start, number) > System.nanoTime()) {
        // The tick of the timer that paces the Rust clients.
        LockSupport.parkNanos(1_000_000);
      }
      String key = job.is("slow_ordered") ? Integer.toString(number % KEYS) : null;
      var record = new ProducerRecord<>(topic, key, new Reading(number, text));
      record
          .headers()
          .add("ce_dataversion", "1".getBytes(UTF_8))
          .add("ce_id", new UUID(random.nextLong(), random.nextLong()).toString().getBytes(UTF_8))
          .add("ce_source", "/bench".getBytes(UTF_8))
          .add("ce_specversion", "1.0".getBytes(UTF_8))
          .add("ce_time", Instant.now().toString().getBytes(UTF_8))
          .add("ce_type", "bench.reading".getBytes(UTF_8))
          .add("content-type", "application/json".getBytes(UTF_8));
      template
          .send(record)
          .whenComplete(
              (stored, error) -> {
                if (error != null) {
                  fail(error);
                }
                unconfirmed.countDown();
              });
    }
    unconfirmed.await();
  }

  private void handle(int number) {
    if (job.is("slow_ordered")) {
      LockSupport.parkNanos(10_000_000);
      if (handledOfKey.getAndIncrement(number % KEYS) != number / KEYS) {
        fail("message " + number + " was out of order");
      }
    }
    if (tally.add(number) && job.is("retry_mix") && number % 100 == 0) {
      throw new IllegalStateException("as planned");
    }
  }

  private void consume() {
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", servers,
            "group.id", job.name("bench"),
            "auto.offset.reset", "earliest",
            "max.poll.records", job.is("consume_batch") ? 256 : 2000);
    var properties = new ContainerProperties(job.name("readings"));
    properties.setSyncCommits(false);
    MessageListener<String, Reading> each =
        record -> {
          if (!"bench.reading".equals(new String(record.headers().lastHeader("ce_type").value(), UTF_8))) {
            fail("another type");
          }
          handle(record.value().number());
        };
    BatchMessageListener<String, Reading> batch = records -> records.forEach(each::onMessage);
    properties.setMessageListener(job.is("consume_batch") ? batch : each);
    var json = new JacksonJsonDeserializer<>(Reading.class, false);
    var container =
        new ConcurrentMessageListenerContainer<>(
            new DefaultKafkaConsumerFactory<>(settings, new StringDeserializer(), json), properties);
    container.setConcurrency(job.is("slow_ordered") ? PARTITIONS : 2);
    // This is the first step of a non-blocking retry, and the only one that is timed.
    var retries = new TopicPartition(job.name("readings--bench--retry"), -1);
    var forward = new DeadLetterPublishingRecoverer(template, (record, error) -> retries);
    var errors = new DefaultErrorHandler(forward, new FixedBackOff(0, 0));
    errors.setSeekAfterError(false);
    container.setCommonErrorHandler(errors);
    container.start();
  }

  private Tally.Measured measure() throws IOException, InterruptedException {
    if (job.fills() || job.is("publish")) {
      publish(0, job.warmUp(), null);
      var start = Tally.Mark.now();
      publish(job.warmUp(), job.total(), null);
      return start.until(Tally.Mark.now(), job.messages(), null);
    }
    consume();
    if (job.is("latency")) {
      publish(0, job.warmUp(), null);
      tally.warmedUp.join();
      publish(job.warmUp(), job.total(), tally.startPace());
    }
    return tally.measured();
  }

  public static void main(String[] arguments) throws IOException, InterruptedException {
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
    CompletableFuture.delayedExecutor(10, TimeUnit.MINUTES).execute(() -> fail("the run did not end"));
    var json = JsonMapper.builder().propertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE).build();
    var job = json.readValue(System.getenv("FERRYBUS_BENCH_JOB"), Job.class);
    System.out.println(json.writeValueAsString(new Peer(job).measure()));
    Runtime.getRuntime().halt(0);
  }
}
