-- Each topic becomes a log of batches, which all its groups read.

-- A row holds up to 512 messages. A message's position is `number << 15 | its index in the batch`.
CREATE TABLE ferrybus_log (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    topic  TEXT NOT NULL,
    -- If it is set, the batch is for this queue alone. No queue has the id 0.
    queue  INTEGER,
    -- A JSON array of where each message starts in `data`, and where the last one ends.
    bounds TEXT NOT NULL,
    -- A JSON array of the hash of each message's key. It is empty on an unordered topic, and in a
    -- batch from schema 1.
    hashes TEXT NOT NULL,
    data   BLOB NOT NULL
) STRICT;
CREATE INDEX ferrybus_log_by_topic ON ferrybus_log (topic);

CREATE TABLE ferrybus_cursors (
    queue   INTEGER PRIMARY KEY,
    -- It rises with each claim and each release.
    version INTEGER NOT NULL,
    -- The first position that has not been read.
    next    INTEGER NOT NULL
) STRICT;

-- Messages that the cursor has passed and that are not finished. A row with an owner is a claim.
CREATE TABLE ferrybus_pending (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    queue   INTEGER NOT NULL,
    owner   INTEGER,
    -- Unclaimed rows are taken by rank, and then by id. The rank of a retry is its due time in
    -- milliseconds, of skipped keys the cursor's version, and of a released claim minus that version.
    rank    INTEGER NOT NULL,
    -- A JSON array of the distinct hashes of skipped keys, if they are few. A search can then pass the whole row.
    keys    TEXT,
    -- A JSON array with [position, size, key hash, redeliveries, failure] for each message, or
    -- null once it is finished.
    entries TEXT NOT NULL
) STRICT;
CREATE INDEX ferrybus_pending_unclaimed ON ferrybus_pending (queue, rank) WHERE owner IS NULL;
CREATE INDEX ferrybus_pending_claimed ON ferrybus_pending (queue, owner) WHERE owner IS NOT NULL;

-- The facts that a group's instances share about one topic.
CREATE TABLE IF NOT EXISTS ferrybus_group_records (
    queue INTEGER NOT NULL REFERENCES ferrybus_queues ON DELETE CASCADE,
    name  TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (queue, name)
) STRICT;

-- A new group starts at the end of the log.
CREATE TRIGGER ferrybus_queue_created AFTER INSERT ON ferrybus_queues BEGIN
    INSERT INTO ferrybus_cursors SELECT new.id, 1, (coalesce(max(number), 0) + 1) << 15 FROM ferrybus_log;
END;

DROP TRIGGER ferrybus_queue_deleted;
CREATE TRIGGER ferrybus_queue_deleted AFTER DELETE ON ferrybus_queues BEGIN
    DELETE FROM ferrybus_cursors WHERE queue = old.id;
    DELETE FROM ferrybus_pending WHERE queue = old.id;
    DELETE FROM ferrybus_dead_letters WHERE queue = old.id;
END;

-- An inbox may remember the position of a message that is gone, so none is given out again.
INSERT INTO sqlite_sequence SELECT 'ferrybus_log', seq FROM sqlite_sequence WHERE name = 'ferrybus_messages';

-- Each message of schema 1 becomes a batch for its queue. One that has been delivered before becomes
-- pending as well, so its batch is for no cursor. A claim stays with its instance until the lease ends.
INSERT INTO ferrybus_log
SELECT message.id, topic, iif(owner IS NULL AND failure IS NULL AND redeliveries = 0, queue, 0),
    json_array(0, 12 + coalesce(length(key), 0) + length(headers) + coalesce(length(payload), 0)), '[]',
    unhex(printf('%08x', coalesce(length(key), 0xffffffff)) || hex(key) || printf('%08x', length(headers)) || hex(headers)
        || printf('%08x', coalesce(length(payload), 0xffffffff)) || hex(payload))
FROM ferrybus_messages AS message JOIN ferrybus_queues ON ferrybus_queues.id = queue;

INSERT INTO ferrybus_pending (queue, owner, rank, entries)
SELECT message.queue, owner, due_at, json_array(json_array(number << 15, length(data), NULL, redeliveries, failure))
FROM ferrybus_messages AS message JOIN ferrybus_log AS batch ON number = id AND batch.queue = 0 ORDER BY id;

INSERT INTO ferrybus_cursors SELECT id, 1, 0 FROM ferrybus_queues;

-- An instance that is still running on schema 1 finds no messages, and is told why it must stop as
-- soon as it publishes, renews its lease or joins.
DELETE FROM ferrybus_messages;
CREATE TRIGGER ferrybus_outdated_publish BEFORE INSERT ON ferrybus_messages BEGIN
    SELECT RAISE(ABORT, 'the schema of `broker` is now version 2, and this ferrybus knows 1; upgrade it');
END;
ALTER TABLE ferrybus_instances ADD schema INTEGER NOT NULL DEFAULT 1;
CREATE TRIGGER ferrybus_outdated_join BEFORE INSERT ON ferrybus_instances WHEN new.schema = 1 BEGIN
    INSERT INTO ferrybus_messages (queue, due_at, headers) VALUES (0, 0, x'');
END;
CREATE TRIGGER ferrybus_outdated_renewal BEFORE UPDATE ON ferrybus_instances WHEN new.schema = 1 BEGIN
    INSERT INTO ferrybus_messages (queue, due_at, headers) VALUES (0, 0, x'');
END;
