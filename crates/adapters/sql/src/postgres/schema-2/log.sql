-- Writing and reading the log.
--
-- Each step is one call, so a client that freezes holds no lock. The functions rule out table scans,
-- because a table goes from empty to huge faster than its statistics and cached plans follow.
-- Starting a statement is most of what a small step costs, so there are few. Helpers return a value,
-- because an expression starts no statement and PERFORM does.

-- At a higher level, a step would not see the one before it. The client then asks again at this level.
CREATE FUNCTION ferrybus_require_read_committed() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') LIKE 'read %' THEN RETURN true; END IF;
    RAISE serialization_failure USING MESSAGE = 'the ferrybus functions need READ COMMITTED';
END $$;

CREATE FUNCTION ferrybus_stripes(of_topic text) RETURNS SETOF integer LANGUAGE sql STABLE AS $$
    SELECT generate_series(0, (SELECT stripe FROM ferrybus_log WHERE topic = of_topic ORDER BY stripe DESC LIMIT 1))
$$;

-- A new group starts after the last batch of each stripe.
CREATE FUNCTION ferrybus_queue_created() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    INSERT INTO ferrybus_cursors VALUES (new.id, 1, new.topic, (SELECT ordered FROM ferrybus_topics WHERE name = new.topic), 0, ARRAY(
        SELECT (SELECT (max(number) + 1) << 15 FROM ferrybus_log WHERE topic = new.topic AND stripe = used)
        FROM ferrybus_stripes(new.topic) AS used), '{}');
    RETURN NULL;
END $$;
CREATE TRIGGER ferrybus_queue_created AFTER INSERT ON ferrybus_queues
    FOR EACH ROW EXECUTE FUNCTION ferrybus_queue_created();

-- Stores a batch for every queue of the topic, or for one. Returns whether the topic has a queue.
CREATE FUNCTION ferrybus_append(to_topic text, only_queue bigint, starts integer[], key_hashes bigint[], messages bytea)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE checked boolean := ferrybus_require_read_committed(); locks integer := hashtext(to_topic) & ~63; ours integer := 0; given bigint; highest bigint;
BEGIN
    -- The stripe is ours until the commit, so no cursor can pass this batch. Other publishers take
    -- other stripes, and so share a flush of the WAL and do not wait for a slow transaction.
    WHILE NOT pg_try_advisory_xact_lock('ferrybus_log'::regclass::oid::integer, locks | ours) LOOP
        ours := ours + 1;
        CONTINUE WHEN ours < 64;
        ours := pg_backend_pid() & 63;
        PERFORM pg_advisory_xact_lock('ferrybus_log'::regclass::oid::integer, locks | ours);
    END LOOP;
    -- The head is read under the statement's lock on the log, which a rotation waits for.
    INSERT INTO ferrybus_log (queue, segment, stripe, topic, bounds, hashes, data)
    SELECT only_queue, (SELECT head FROM ferrybus_segments ORDER BY version DESC LIMIT 1), ours, to_topic,
        starts, CASE WHEN ordered THEN key_hashes END, messages
    FROM ferrybus_topics WHERE name = to_topic AND EXISTS (SELECT FROM ferrybus_queues WHERE topic = to_topic)
    RETURNING number, greatest(
        (SELECT number FROM ferrybus_log WHERE topic = to_topic AND stripe = ours ORDER BY number DESC LIMIT 1),
        (SELECT last_number FROM ferrybus_segments ORDER BY version DESC LIMIT 1)) INTO given, highest;
    IF NOT FOUND THEN RETURN false; END IF;
    -- Logical replication copies no sequence, and the cursors would never read such a batch.
    IF given <= highest THEN
        RAISE 'the sequence of ferrybus_log is behind its data, as after logical replication; run: SELECT setval(%, %)',
            quote_literal(pg_get_serial_sequence('ferrybus_log', 'number')),
            greatest(highest, (SELECT max(number) FROM ferrybus_log));
    END IF;
    RETURN true;
END $$;

-- The oldest batches that a cursor has not finished. `skip` counts the messages that it has read.
CREATE FUNCTION ferrybus_unread(of_topic text, nexts bigint[], most bigint)
RETURNS TABLE (first bigint, skip integer, queue bigint, bounds integer[], hashes bigint[], data bytea) LANGUAGE sql STABLE AS $$
    SELECT (number << 15) | (used << 9), CASE WHEN number = nexts[used + 1] >> 15 THEN (nexts[used + 1] & 511)::integer ELSE 0 END,
        queue, bounds, hashes, data
    FROM ferrybus_stripes(of_topic) AS used, LATERAL (
        SELECT number, queue, bounds, hashes, data FROM ferrybus_log
        WHERE topic = of_topic AND stripe = used AND number >= coalesce(nexts[used + 1], 0) >> 15 ORDER BY number LIMIT most
    ) AS batch
    ORDER BY number LIMIT most
$$;

-- Returns a row for each run of messages that are next to each other in a batch.
CREATE FUNCTION ferrybus_read_runs(source bigint, firsts bigint[], counts integer[])
RETURNS TABLE (first bigint, starts integer[], messages bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan SET work_mem = '64MB' AS $$
BEGIN
    RETURN QUERY SELECT run.first, bounds[low : low + run.count],
        substring(data FROM bounds[low] + 1 FOR bounds[low + run.count] - bounds[low])
    FROM (SELECT *, (run.first & 511)::integer + 1 AS low FROM unnest(firsts, counts) AS run (first, count)) AS run, LATERAL (
        SELECT bounds, data FROM ferrybus_log
        WHERE topic = (SELECT topic FROM ferrybus_queues WHERE id = source) AND stripe = ((run.first >> 9) & 63)::integer AND number = run.first >> 15 LIMIT 1
    ) AS batch;
END $$;

-- An entry with no message is discarded. Returns, for each, whether it was still there.
CREATE FUNCTION ferrybus_resolve_letters(source bigint, letters text[], key_hashes bigint[], messages bytea[])
RETURNS boolean[] LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE entry record; results boolean[] := '{}'; of_topic text := (SELECT topic FROM ferrybus_queues WHERE id = source);
BEGIN
    FOR entry IN SELECT * FROM unnest(letters, key_hashes, messages) AS batch (letter, hash, message) LOOP
        DELETE FROM ferrybus_dead_letters WHERE id = entry.letter AND queue + 0 = source;
        results := results || FOUND;
        IF FOUND AND entry.message IS NOT NULL THEN
            PERFORM ferrybus_append(of_topic, source, ARRAY[0, length(entry.message)], ARRAY[entry.hash], entry.message);
        END IF;
    END LOOP;
    RETURN results;
END $$;
