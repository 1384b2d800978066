/** Mirrors Job in benches/src. */
record Job(
    String url,
    String namespace,
    String scenario,
    int messages,
    int payloadBytes,
    double rate,
    boolean fills) {

  int warmUp() {
    return (messages + 9) / 10;
  }

  int total() {
    return warmUp() + messages;
  }

  boolean is(String name) {
    return scenario.equals(name);
  }

  String name(String resource) {
    return namespace + "--" + resource;
  }

  /** When a timed message should be sent, in nanoseconds. */
  long due(long start, int number) {
    return start + (long) ((number - warmUp()) / rate * 1e9);
  }
}
