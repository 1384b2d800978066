-- The facts that a group's instances share about one topic.
CREATE TABLE ferrybus_group_records (
    queue bigint NOT NULL REFERENCES ferrybus_queues ON DELETE CASCADE,
    name  text NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (queue, name)
);
