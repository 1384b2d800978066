"""Requests between ferrybus and a plain RabbitMQ client, in both directions."""

import json
import subprocess

import pika
import pytest


def next_message(channel, queue):
    method, properties, body = next(channel.consume(queue, auto_ack=True, inactivity_timeout=60))
    assert method, f"nothing came to {queue}"
    return properties, json.loads(body)


@pytest.fixture
def pricing(programs, url_of):
    command = [programs / "examples/requests", url_of("amqp")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield
        process.kill()


@pytest.mark.usefixtures("pricing")
@pytest.mark.parametrize("is_direct", [False, True])
def test_ferrybus_answers_pika(channel, namespace, is_direct):
    own_queue = channel.queue_declare("", exclusive=True).method.queue
    queue, replies = "amq.rabbitmq.reply-to" if is_direct else own_queue, {}

    def note(_channel, _method, properties, body):
        replies[properties.correlation_id] = (properties.headers["ce-type"], json.loads(body))

    channel.basic_consume(queue, note, auto_ack=True)
    for article in ["teapot", "moon"]:
        properties = pika.BasicProperties(reply_to=queue, correlation_id=f"for the {article}")
        channel.basic_publish(
            f"{namespace}--prices", "", json.dumps({"article": article}), properties
        )
    for _ in range(600):
        if len(replies) < 2:
            channel.connection.process_data_events(0.1)
    assert replies == {
        "for the teapot": ("ferrybus.reply", {"cents": 1495}),
        "for the moon": ("ferrybus.reply.error", "no such article"),
    }


@pytest.mark.usefixtures("pricing")
def test_a_caller_cannot_have_its_reply_put_in_a_groups_queue(channel, namespace):
    dead = f"{namespace}--prices--pricing--dead"
    properties = pika.BasicProperties(reply_to=dead, correlation_id="1")
    channel.basic_publish(f"{namespace}--prices", "", '{"article": "teapot"}', properties)
    properties, body = next_message(channel, dead)
    assert body == {"article": "teapot"}
    assert "may be a group's" in properties.headers["ferrybus-failure"]


@pytest.mark.parametrize(
    ("headers", "answer", "output"),
    [
        (None, {"cents": 7}, "7 cents\n"),
        ({"ce-type": "ferrybus.reply.error"}, "gone", "refused: gone\n"),
    ],
)
def test_pika_answers_ferrybus(channel, namespace, programs, url_of, headers, answer, output):
    queue = channel.queue_declare(f"rpc-{namespace}", exclusive=True).method.queue
    url = f"{url_of('amqp')}&alias=prices:amq.default&routing_key=prices:{queue}"
    command = [programs / "examples/requests", url, "kettle"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as caller:
        request, body = next_message(channel, queue)
        assert body == {"article": "kettle"}
        assert 0 < int(request.expiration) <= 30_000
        # A stranger's reply and a repeated one do no harm.
        for correlation_id, reply in [("another", 1), *2 * [(request.correlation_id, answer)]]:
            properties = pika.BasicProperties(headers=headers, correlation_id=correlation_id)
            channel.basic_publish("", request.reply_to, json.dumps(reply), properties)
        assert caller.communicate(timeout=60)[0] == output
