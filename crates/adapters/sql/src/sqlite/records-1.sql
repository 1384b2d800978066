-- The facts that a group's instances share about one topic.
CREATE TABLE ferrybus_group_records (
    queue INTEGER NOT NULL REFERENCES ferrybus_queues ON DELETE CASCADE,
    name  TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (queue, name)
) STRICT;
