CREATE INDEX ferrybus_outbox_refused ON ferrybus_outbox (id) WHERE attempts > 0;

-- A scheduled message now says when it is due, or an inbox might find it too old. This adds that header.
UPDATE ferrybus_outbox SET size = size + 46, headers = unhex(hex(headers) || '0000000e' || hex('ce_publishtime') || '00000018'
    || hex(strftime('%Y-%m-%dT%H:%M:%fZ', publish_at / 1000.0, 'unixepoch')))
WHERE state = 1;

-- One row: how large a message may be, in bytes. NULL is no limit.
CREATE TABLE ferrybus_outbox_limits (
    -- A random number, which tells this outbox from others.
    outbox_id           INTEGER PRIMARY KEY,
    -- From the application.
    given_bytes         INTEGER,
    -- From the relay that started last: the whole message, and its key and headers.
    broker_bytes        INTEGER,
    broker_header_bytes INTEGER
) STRICT;
INSERT INTO ferrybus_outbox_limits (outbox_id) VALUES (random());

-- For other clients, which would not notice that a statement inserted nothing.
CREATE TRIGGER ferrybus_outbox_fits BEFORE INSERT ON ferrybus_outbox BEGIN
    SELECT RAISE(ABORT, 'the message is too large for the broker; see ferrybus_outbox_limits') FROM ferrybus_outbox_limits
    WHERE new.size > given_bytes OR new.size > broker_bytes
        OR new.size - coalesce(length(new.payload), 0) > broker_header_bytes;
END;
