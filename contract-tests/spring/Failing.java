import java.io.IOException;
import java.util.Map;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.IntegerDeserializer;
import org.apache.kafka.common.serialization.IntegerSerializer;
import org.apache.kafka.common.serialization.Serializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.kafka.annotation.EnableKafkaRetryTopic;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.support.serializer.DelegatingByTypeSerializer;
import org.springframework.kafka.support.serializer.ErrorHandlingDeserializer;
import org.springframework.scheduling.TaskScheduler;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import org.springframework.util.backoff.FixedBackOff;

/** Fails every record, so that Spring dead-letters it in each of its two ways. Values are 32-bit numbers. */
@Configuration(proxyBeanMethods = false)
@EnableKafkaRetryTopic
public class Failing {
  private static final Map<String, Object> SETTINGS =
      Map.of("bootstrap.servers", System.getProperty("servers"), "auto.offset.reset", "earliest");

  /** Spring makes the instance. */
  public Failing() {}

  @Bean
  KafkaTemplate<String, Object> kafkaTemplate() {
    Map<Class<?>, Serializer<?>> values =
        Map.of(byte[].class, new ByteArraySerializer(), Integer.class, new IntegerSerializer());
    return new KafkaTemplate<>(
        new DefaultKafkaProducerFactory<>(SETTINGS, new StringSerializer(), new DelegatingByTypeSerializer(values)));
  }

  @Bean
  TaskScheduler scheduler() {
    return new ThreadPoolTaskScheduler();
  }

  @Bean
  ConcurrentKafkaListenerContainerFactory<String, Integer> kafkaListenerContainerFactory(
      KafkaTemplate<String, Object> template) {
    var factory = new ConcurrentKafkaListenerContainerFactory<String, Integer>();
    factory.setConsumerFactory(
        new DefaultKafkaConsumerFactory<>(
            SETTINGS, new StringDeserializer(), new ErrorHandlingDeserializer<>(new IntegerDeserializer())));
    factory.setCommonErrorHandler(
        new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template), new FixedBackOff(0, 1)));
    return factory;
  }

  @KafkaListener(topics = "${plain}", groupId = "${plain}-group")
  void plain(Integer order) {
    throw new IllegalStateException("order " + order + " is unknown");
  }

  @RetryableTopic(attempts = "3", autoCreateTopics = "false", autoStartDltHandler = "false", kafkaTemplate = "kafkaTemplate")
  @KafkaListener(topics = "${retried}", groupId = "${retried}-group")
  void retried(Integer order) {
    plain(order);
  }

  public static void main(String[] arguments) throws IOException {
    new AnnotationConfigApplicationContext(Failing.class);
    System.in.readAllBytes();
    Runtime.getRuntime().halt(0);
  }
}
