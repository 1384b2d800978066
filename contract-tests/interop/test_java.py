"""Kafka's own console producer and consumer, which are its Java client."""

import json
import subprocess
from collections import defaultdict

KEYS = [
    "a",
    "order-1",
    "C536379",
    "a much longer key than the others",
    *map(str, range(536365, 536405)),
]


def run(*command, lines=()):
    done = subprocess.run(
        command,
        input="".join(f"{line}\n" for line in lines),
        text=True,
        stdout=subprocess.PIPE,
        check=True,
        timeout=120,
    )
    return done.stdout.splitlines()


def test_both_put_a_key_in_the_same_partition_and_read_each_other(url_of, namespace, programs):
    ferrybus, topic = [programs / "ferrybus", "--broker", url_of("kafka")], f"{namespace}--t"

    def java(tool, *options, lines=()):
        tool = f"org.apache.kafka.tools.{tool}"
        return run(
            "scripts/brokers", "control", "kafka", tool, "--topic", topic, *options, lines=lines
        )

    ours, theirs = [json.dumps({"key": key}) for key in KEYS], [f"from Java: {key}" for key in KEYS]
    run(*ferrybus, "provision", "t", "--group", "g", "--ordered", "--partitions", "10")
    run(*ferrybus, "publish", "t", "--ordered", "--key-field", "key", lines=ours)
    java(
        "ConsoleProducer",
        "--reader-property",
        "parse.key=true",
        lines=map("{}\t{}".format, KEYS, theirs),
    )

    total = str(2 * len(KEYS))
    shown = [f"--formatter-property=print.{field}=true" for field in ["partition", "key"]]
    records = [
        line.split("\t")
        for line in java(
            "consumer.ConsoleConsumer", "--from-beginning", "--max-messages", total, *shown
        )
    ]
    partitions = defaultdict(set)
    for partition, key, _ in records:
        partitions[key].add(partition)
    assert [len(partitions[key]) for key in KEYS] == [1] * len(KEYS)
    assert len({record[0] for record in records}) > 5
    assert sorted(record[2] for record in records) == sorted(ours + theirs)
    assert sorted(
        run(*ferrybus, "consume", "t", "--group", "g", "--ordered", "--max", total)
    ) == sorted(ours + theirs)
