-- Freeing space. Publishers write to one segment, the head, while the other drains and is emptied.

-- For each stripe of each topic that has a queue, the first batch that some queue has not finished reading.
CREATE FUNCTION ferrybus_tails() RETURNS TABLE (topic text, stripe integer, number bigint) LANGUAGE sql STABLE AS $$
    SELECT state.topic, used, min(coalesce(nexts[used + 1], 0)) >> 15
    FROM ferrybus_queues, ferrybus_cursor(id) AS state, ferrybus_stripes(state.topic) AS used GROUP BY 1, 2 ORDER BY 1, 2
$$;

CREATE FUNCTION ferrybus_unread_in(part integer) RETURNS TABLE (address tid, size bigint) LANGUAGE sql STABLE AS $$
    SELECT batch.* FROM ferrybus_tails() AS tail, LATERAL (
        SELECT ctid, length(data)::bigint FROM ferrybus_log
        WHERE segment = part AND topic = tail.topic AND stripe = tail.stripe AND number >= tail.number ORDER BY number
    ) AS batch
$$;

-- The batches that have pending messages, with the indexes and the total size of those.
CREATE FUNCTION ferrybus_pending_in(part integer) RETURNS TABLE (address tid, kept integer[], size bigint) LANGUAGE sql STABLE AS $$
    SELECT ctid, kept, size FROM (
        SELECT topic, position >> 9 AS batch, array_agg((position & 511)::integer) AS kept, sum(size)::bigint AS size
        FROM (
            SELECT DISTINCT topic, position, size
            FROM ferrybus_pending AS pending JOIN ferrybus_queues ON ferrybus_queues.id = queue, ferrybus_entries(pending)
        ) AS message GROUP BY topic, position >> 9
    ) AS wanted, LATERAL (
        SELECT ctid FROM ferrybus_log
        WHERE segment = part AND topic = wanted.topic AND stripe = (batch & 63)::integer AND number = batch >> 6 LIMIT 1
    ) AS stored
$$;

-- Estimates the bytes in a segment, and those that are still needed, from about 1,000 of its pages.
CREATE FUNCTION ferrybus_usage(part integer, OUT total float8, OUT needed float8) LANGUAGE plpgsql SET enable_seqscan = on AS $$
DECLARE share float8 := least(1, 8e6 / greatest(pg_relation_size('ferrybus_log_' || part), 1));
BEGIN
    SELECT coalesce(sum(size), 0) / share, coalesce(sum(size) FILTER (WHERE batch.number >= tail.number), 0) / share
    INTO total, needed FROM (
        SELECT topic, stripe, number, length(data) AS size FROM ferrybus_log TABLESAMPLE SYSTEM (100 * share) WHERE segment = part
    ) AS batch LEFT JOIN ferrybus_tails() AS tail ON tail.topic = batch.topic COLLATE "C" AND tail.stripe = batch.stripe;
    needed := needed + (SELECT coalesce(sum(size), 0) FROM ferrybus_pending_in(part));
END $$;

-- Moves some of what is still needed to the other segment. Positions stay the same.
CREATE FUNCTION ferrybus_evacuate(part integer) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE step bigint := 16 << 20;
BEGIN
    UPDATE ferrybus_log SET segment = 1 - part WHERE segment = part AND ctid = ANY (ARRAY(
        SELECT address FROM (
            SELECT address, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
            FROM (SELECT * FROM ferrybus_unread_in(part) LIMIT 10000) AS unread
        ) AS unread WHERE bytes_before < step));
    IF FOUND THEN RETURN; END IF;
    -- Every cursor has passed the rest, so only its pending messages are kept. Finding those reads
    -- every pending row, so the step grows with them.
    UPDATE ferrybus_log SET segment = 1 - part, queue = 0, hashes = NULL, bounds = thinned.bounds, data = thinned.data
    FROM (
        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before, sum(size) OVER () AS bytes FROM ferrybus_pending_in(part)
    ) AS wanted, LATERAL (
        SELECT 0 || array_agg(ends::integer ORDER BY i) AS bounds, string_agg(message, '' ORDER BY i) AS data FROM (
            SELECT i, message, sum(length(message)) OVER (ORDER BY i) AS ends FROM (
                SELECT i, CASE WHEN i - 1 = ANY (kept) THEN substring(data FROM bounds[i] + 1 FOR bounds[i + 1] - bounds[i]) ELSE '' END AS message
                FROM ferrybus_log, generate_series(1, cardinality(bounds) - 1) AS i WHERE segment = part AND ctid = address OFFSET 0
            ) AS messages
        ) AS messages
    ) AS thinned
    WHERE segment = part AND ctid = address AND bytes_before < greatest(step, least(bytes / 16, 16 * step));
END $$;

-- Whether a snapshot is open that is older than so many transactions. Vacuum's has no user, and reads nothing.
CREATE FUNCTION ferrybus_has_snapshot(older_than bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL
            AND coalesce(datname = current_database(), true) AND age(backend_xmin) > older_than
        UNION ALL SELECT FROM pg_replication_slots WHERE age(xmin) > older_than)
$$;

-- Clearing `freed_at` empties the segment. This runs as the owner of the tables, so that no role needs
-- the right to truncate them. It therefore uses nothing from a schema that others can create in.
CREATE FUNCTION ferrybus_segment_freed() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    new.last_number := greatest(old.last_number,
        pg_sequence_last_value(pg_get_serial_sequence(format('%I.ferrybus_log', TG_TABLE_SCHEMA), 'number')::regclass));
    EXECUTE format('TRUNCATE %I.%I', TG_TABLE_SCHEMA, 'ferrybus_log_' || (1 - old.head));
    RETURN new;
END $$;
REVOKE EXECUTE ON FUNCTION ferrybus_segment_freed FROM PUBLIC;
CREATE TRIGGER ferrybus_segment_freed BEFORE UPDATE ON ferrybus_segments
    FOR EACH ROW WHEN (old.freed_at IS NOT NULL AND new.freed_at IS NULL) EXECUTE FUNCTION ferrybus_segment_freed();

-- Takes the next step, if one is due. Returns whether another is due at once.
CREATE FUNCTION ferrybus_free_space() RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '100ms' SET jit = off AS $$
DECLARE
    slack constant bigint := 32 << 20;
    state ferrybus_segments; tail integer; tail_table regclass; in_head record; in_tail record;
    oldest tid; is_moving boolean := false; pause interval := '1 second';
BEGIN
    IF NOT pg_try_advisory_xact_lock('ferrybus_segments'::regclass::oid::integer, 0) THEN RETURN false; END IF;
    PERFORM ferrybus_require_read_committed();
    SELECT * INTO state FROM ferrybus_segments ORDER BY version DESC LIMIT 1;
    tail := 1 - state.head; tail_table := 'ferrybus_log_' || tail;
    IF state.check_at BETWEEN now() AND now() + interval '1 hour'
        OR pg_relation_size('ferrybus_log_0') + pg_relation_size('ferrybus_log_1') = 0 THEN RETURN false; END IF;
    BEGIN
        -- This comes first, since a restored segment can be both marked and empty, and the mark must not pass to the other.
        IF state.freed_at IS NOT NULL THEN
            -- TRUNCATE hides rows even from older snapshots, so it waits for those. A dump locks its
            -- tables soon after taking its snapshot, so in the end that lock can decide.
            IF now() > state.freed_at + interval '5 minutes' OR NOT ferrybus_has_snapshot(txid_current() - state.freed_by - 1) THEN
                -- A later snapshot may hold the lock. If so, the next attempt waits for that one.
                state.freed_at := now(); state.freed_by := txid_current();
                UPDATE ferrybus_segments SET freed_at = NULL WHERE version = state.version;
                state.freed_at := NULL; state.freed_by := NULL;
            END IF;
        ELSIF pg_relation_size(tail_table) = 0 THEN
            in_head := ferrybus_usage(state.head);
            IF in_head.total - in_head.needed > slack * (now() < state.changed_at + interval '1 minute')::integer THEN
                -- Once the publishers that are under way have ended, nothing more is added to the old head.
                LOCK ONLY ferrybus_log IN SHARE MODE;
                state.head := tail; state.changed_at := now();
            END IF;
        ELSE
            oldest := (SELECT address FROM ferrybus_unread_in(tail) LIMIT 1);
            IF oldest <> state.first_unread THEN state.changed_at := now(); END IF;
            IF oldest IS NULL AND NOT EXISTS (SELECT FROM ferrybus_pending_in(tail)) THEN
                state.freed_at := now(); state.freed_by := txid_current();
            ELSE
                in_head := ferrybus_usage(state.head); in_tail := ferrybus_usage(tail);
                -- Each move is paid for by the space that it frees. A backlog that is draining is left to drain.
                is_moving := in_head.total - in_head.needed > greatest(slack, in_tail.needed / 2)
                    OR now() > state.changed_at + interval '5 seconds' AND in_tail.needed < greatest(1 << 20, pg_total_relation_size(tail_table) / 4);
                -- Under an old snapshot, every reader would pass the rows that a move leaves behind.
                IF is_moving AND in_head.total - in_head.needed < greatest(32 * slack, 2 * in_tail.needed) THEN
                    is_moving := NOT ferrybus_has_snapshot((SELECT age(xmin) FROM ferrybus_segments WHERE version = state.version));
                END IF;
            END IF;
            IF is_moving THEN
                PERFORM ferrybus_evacuate(tail);
                oldest := (SELECT address FROM ferrybus_unread_in(tail) LIMIT 1);
            END IF;
        END IF;
    EXCEPTION WHEN lock_not_available THEN
        pause := '3 seconds';
    END;
    UPDATE ferrybus_segments SET version = version + 1, head = state.head, changed_at = state.changed_at,
        first_unread = oldest, freed_at = state.freed_at, freed_by = state.freed_by,
        -- A search through many pending rows must not take much of the server's time.
        check_at = CASE WHEN is_moving THEN now() ELSE now() + greatest(pause, 20 * (clock_timestamp() - now())) END
    WHERE version = state.version;
    RETURN is_moving;
END $$;
