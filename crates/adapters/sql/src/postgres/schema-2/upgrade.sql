-- Moving from schema 1.

-- Each message becomes a batch for its queue. One that has been delivered before becomes pending
-- as well, so its batch is for no cursor. A claim stays with its instance until the lease ends.
INSERT INTO ferrybus_log (number, queue, segment, stripe, topic, bounds, hashes, data)
SELECT message.id, CASE WHEN owner IS NULL AND failure IS NULL AND redeliveries = 0 THEN queue ELSE 0 END, 0, 0, topic,
    ARRAY[0, length(packed)], CASE WHEN ordered THEN ARRAY[key_hash] END, packed
FROM ferrybus_messages AS message JOIN ferrybus_queues ON ferrybus_queues.id = queue JOIN ferrybus_topics ON name = topic, LATERAL (
    SELECT coalesce(int4send(length(key)) || key, int4send(-1)) || int4send(length(headers)) || headers
        || coalesce(int4send(length(payload)) || payload, int4send(-1)) AS packed OFFSET 0
) AS packing;
-- An inbox may remember the position of a message that is gone, so none is given out again.
SELECT setval(pg_get_serial_sequence('ferrybus_log', 'number'),
    greatest(max(number), pg_sequence_last_value(pg_get_serial_sequence('ferrybus_messages', 'id')))) FROM ferrybus_log;

INSERT INTO ferrybus_pending (queue, owner, rank, done, positions, sizes, hashes, redeliveries, failures)
SELECT message.queue, owner, CASE WHEN isfinite(due_at) THEN ferrybus_micros(due_at) ELSE 0 END, B'0',
    ARRAY[number << 15], ARRAY[length(data)], hashes, ARRAY[redeliveries], ARRAY[failure]
FROM ferrybus_messages AS message JOIN ferrybus_log AS batch ON number = id AND batch.queue = 0 ORDER BY id;

INSERT INTO ferrybus_cursors
SELECT id, 1, topic, ordered, 0, '{0}', ARRAY(SELECT id FROM ferrybus_pending WHERE ordered AND queue = ferrybus_queues.id AND owner IS NOT NULL)
FROM ferrybus_queues JOIN ferrybus_topics ON name = topic;

-- Each role gets the rights on the new tables that it had on ferrybus_messages.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_messages'::regclass
    LOOP
        EXECUTE format(
            'GRANT %s ON ferrybus_log, ferrybus_log_0, ferrybus_log_1, ferrybus_segments, ferrybus_cursors, ferrybus_pending, ferrybus_group_records TO %s',
            held.privilege_type, CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;

-- An instance that is still running on schema 1 is told why it must stop, whatever it calls next.
-- The table stays, empty, for the calls that have been waiting for this migration's lock.
TRUNCATE ferrybus_messages;
CREATE FUNCTION ferrybus_outdated() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the schema of `broker` is now version 2, and this ferrybus knows 1; upgrade it';
END $$;
CREATE TRIGGER ferrybus_outdated BEFORE INSERT OR UPDATE OR DELETE ON ferrybus_messages
    FOR EACH STATEMENT EXECUTE FUNCTION ferrybus_outdated();
DO $$
DECLARE old regproc;
BEGIN
    FOREACH old IN ARRAY '{ferrybus_publish, ferrybus_reap, ferrybus_renew, ferrybus_claim, ferrybus_acknowledge,
        ferrybus_retry, ferrybus_bury, ferrybus_resolve}'::regproc[]
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION %s(%s) RETURNS %s LANGUAGE plpgsql AS %L', old, pg_get_function_arguments(old),
            pg_get_function_result(old), (SELECT prosrc FROM pg_proc WHERE oid = 'ferrybus_outdated'::regproc));
    END LOOP;
END $$;
