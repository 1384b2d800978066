import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.BitSet;
import java.util.concurrent.CompletableFuture;
import java.util.stream.DoubleStream;

/** Counts each message once, and times those after the warm-up. */
final class Tally {
  /** Mirrors Measured in benches/src. */
  record Measured(
      double msgsPerSec, double cpuUsPerMsg, Double peakMemoryBytes, double[] latencyMs) {}

  record Mark(long time, long cpu) {
    static Mark now() {
      long cpu = ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
      return new Mark(System.nanoTime(), cpu);
    }

    Measured until(Mark end, int messages, double[] latencyMs) throws IOException {
      double seconds = (end.time - time) / 1e9;
      return new Measured(
          messages / seconds, (end.cpu - cpu) / 1e3 / messages, peakMemory(), latencyMs);
    }
  }

  final CompletableFuture<Mark> warmedUp = new CompletableFuture<>();
  final CompletableFuture<Mark> complete = new CompletableFuture<>();
  private final Job job;
  private final BitSet seen = new BitSet();
  private int count;
  private long pacedFrom;
  private long[] latencies;

  Tally(Job job) {
    this.job = job;
  }

  private static Double peakMemory() throws IOException {
    Path status = Path.of("/proc/self/status");
    if (!Files.exists(status)) {
      return null;
    }
    return Double.parseDouble(Files.readString(status).split("VmHWM:")[1].split("kB")[0]) * 1024;
  }

  synchronized long startPace() {
    latencies = new long[job.messages()];
    pacedFrom = System.nanoTime();
    return pacedFrom;
  }

  /** Gives whether this was the message's first attempt. */
  synchronized boolean add(int number) {
    if (seen.get(number)) {
      return false;
    }
    seen.set(number);
    if (latencies != null) {
      latencies[number - job.warmUp()] = System.nanoTime() - job.due(pacedFrom, number);
    }
    count++;
    if (count == job.warmUp()) {
      warmedUp.complete(Mark.now());
    } else if (count == job.total()) {
      complete.complete(Mark.now());
    }
    return true;
  }

  Measured measured() throws IOException {
    Mark end = complete.join();
    double[] latencyMs = null;
    if (latencies != null) {
      Arrays.sort(latencies);
      latencyMs =
          DoubleStream.of(0.5, 0.99, 0.999)
              .map(share -> latencies[(int) (latencies.length * share)] / 1e6)
              .toArray();
    }
    return warmedUp.join().until(end, job.messages(), latencyMs);
  }
}
