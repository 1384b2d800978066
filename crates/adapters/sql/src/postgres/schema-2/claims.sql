-- Claiming and settling messages. Locks are taken in this order: instance, queue, pending rows.

CREATE FUNCTION ferrybus_cursor(source bigint) RETURNS SETOF ferrybus_cursors LANGUAGE sql STABLE AS $$
    SELECT * FROM ferrybus_cursors WHERE queue = source ORDER BY version DESC LIMIT 1
$$;

-- Whoever changes a queue's cursor holds its lock alone. Whoever adds a retry shares the lock.
CREATE FUNCTION ferrybus_lock_queue(source bigint, is_shared boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE class integer := 'ferrybus_queues'::regclass::oid::integer; key integer := source % 2147483647;
BEGIN
    PERFORM ferrybus_require_read_committed();
    IF is_shared THEN PERFORM pg_advisory_xact_lock_shared(class, key); ELSE PERFORM pg_advisory_xact_lock(class, key); END IF;
END $$;

CREATE OR REPLACE FUNCTION ferrybus_queue_deleted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM ferrybus_lock_queue(old.id, false);
    DELETE FROM ferrybus_cursors WHERE queue = old.id;
    DELETE FROM ferrybus_pending WHERE queue = old.id;
    DELETE FROM ferrybus_dead_letters WHERE queue = old.id;
    RETURN NULL;
END $$;

CREATE FUNCTION ferrybus_micros(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (extract(epoch FROM moment) * 1000000)::bigint
$$;

-- The unfinished messages of a pending row, in their order. `place` counts from 0.
CREATE FUNCTION ferrybus_entries(pending ferrybus_pending)
RETURNS TABLE (place integer, "position" bigint, size integer, hash bigint, redeliveries integer, failure text)
LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT generate_series(0, length(pending.done) - 1), unnest(pending.positions), unnest(pending.sizes),
            unnest(pending.hashes), unnest(pending.redeliveries), unnest(pending.failures)
    ) AS entry (place) WHERE get_bit(pending.done, place) = 0
$$;

-- The unclaimed messages within a range of ranks, in their order, but for those of some keys.
CREATE FUNCTION ferrybus_waiting(source bigint, lowest bigint, highest bigint, excluded bigint[])
RETURNS TABLE (id bigint, rank bigint, place integer, "position" bigint, size integer, hash bigint, redeliveries integer, failure text)
LANGUAGE sql STABLE AS $$
    SELECT id, rank, entry.* FROM (
        SELECT id, rank, pending FROM ferrybus_pending AS pending
        WHERE queue = source AND owner IS NULL AND rank BETWEEN lowest AND highest ORDER BY rank, id
    ) AS unclaimed, ferrybus_entries(pending) AS entry
    WHERE hash IS NULL OR hash NOT IN (SELECT unnest(excluded))
$$;

CREATE FUNCTION ferrybus_held_keys(me bigint, claims bigint[]) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT DISTINCT hash FROM ferrybus_pending AS claim, ferrybus_entries(claim) WHERE id = ANY (claims) AND owner <> me
$$;

-- Marks messages as done, in rows that `holder` still owns, and deletes each row that is then all done.
CREATE FUNCTION ferrybus_finish(holder bigint, ids bigint[], places integer[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE item record; bits varbit; bit_place integer;
BEGIN
    FOR item IN SELECT id, array_agg(place) AS places FROM unnest(ids, places) AS batch (id, place) GROUP BY id ORDER BY id LOOP
        SELECT done INTO bits FROM ferrybus_pending WHERE id = item.id AND owner IS NOT DISTINCT FROM holder FOR UPDATE;
        CONTINUE WHEN NOT FOUND;
        FOREACH bit_place IN ARRAY item.places LOOP
            bits := set_bit(bits, bit_place, 1);
        END LOOP;
        IF position(B'0' IN bits) = 0 THEN
            DELETE FROM ferrybus_pending WHERE id = item.id;
        ELSE
            UPDATE ferrybus_pending SET done = bits WHERE id = item.id;
        END IF;
    END LOOP;
END $$;

-- Claims waiting messages, and then unread ones. On an ordered topic, it skips the `blocked` keys
-- and those that another instance holds. It returns no messages, since a long answer would wait for
-- the client with the locks held. `taken` is NULL if the lease has run out, or `me` is NULL.
CREATE FUNCTION ferrybus_take(
    me bigint, source bigint, claim bigint, blocked bigint[], max_count integer, max_bytes bigint,
    OUT taken bigint[], OUT has_history boolean, OUT has_more boolean
) LANGUAGE plpgsql STRICT
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    -- So many batches and skipped messages are passed in one call, at most.
    most_passed constant integer := 4096;
    of_topic text; in_order boolean; seen ferrybus_cursors; state ferrybus_cursors; mine ferrybus_pending;
    excluded bigint[] := '{}'; due bigint := ferrybus_micros(clock_timestamp()); lowest bigint;
    ids bigint[]; places integer[]; bytes bigint; page integer := 8; passed integer := 0; part record; last bigint;
BEGIN
    taken := '{}'; has_history := false; has_more := false;
    SELECT topic, ordered INTO of_topic, in_order FROM ferrybus_queues JOIN ferrybus_topics ON name = topic WHERE id = source;
    SELECT * INTO seen FROM ferrybus_cursor(source);
    IF NOT FOUND THEN RETURN; END IF;
    IF in_order THEN
        excluded := blocked || ARRAY(SELECT * FROM ferrybus_held_keys(me, seen.claims));
        due := 1::bigint << 62;
    END IF;
    -- This may pass over a long backlog of skipped keys, so it comes before the lock.
    lowest := (SELECT rank FROM ferrybus_waiting(source, seen.floor, due, excluded) LIMIT 1);
    IF lowest IS NULL AND NOT EXISTS (SELECT FROM ferrybus_unread(of_topic, seen.nexts, 1)) THEN RETURN; END IF;

    IF NOT ferrybus_pin(me) THEN taken := NULL; RETURN; END IF;
    PERFORM ferrybus_lock_queue(source, false);
    SELECT * INTO state FROM ferrybus_cursor(source);
    IF NOT FOUND THEN RETURN; END IF;
    IF in_order AND state.version <> seen.version THEN
        excluded := excluded || ARRAY(SELECT * FROM ferrybus_held_keys(me, state.claims));
    END IF;
    -- The search above still holds for the rows that it saw. Those added since have a higher rank, or a new floor.
    lowest := CASE WHEN in_order AND state.floor >= seen.floor THEN least(lowest, seen.version + 1) ELSE state.floor END;

    SELECT array_agg(id), array_agg(place), coalesce(array_agg(position), '{}'), array_agg(size), array_agg(hash),
        array_agg(redeliveries), array_agg(failure), coalesce(sum(size), 0), coalesce(bool_or(redeliveries > 0 OR failure IS NOT NULL), false)
    INTO ids, places, taken, mine.sizes, mine.hashes, mine.redeliveries, mine.failures, bytes, has_history
    FROM (
        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
        FROM (SELECT * FROM ferrybus_waiting(source, lowest, due, excluded) LIMIT max_count) AS oldest
    ) AS entry WHERE bytes_before < max_bytes;
    IF ids IS NOT NULL THEN PERFORM ferrybus_finish(NULL, ids, places); END IF;

    WHILE cardinality(taken) < max_count AND bytes < max_bytes AND NOT has_more LOOP
        SELECT array_agg(position) FILTER (WHERE is_taken) AS positions, array_agg(size) FILTER (WHERE is_taken) AS sizes,
            array_agg(hash) FILTER (WHERE is_taken AND in_order) AS hashes, coalesce(sum(size) FILTER (WHERE is_taken), 0) AS bytes,
            array_agg(position) FILTER (WHERE is_skipped) AS skipped, array_agg(size) FILTER (WHERE is_skipped) AS skipped_sizes,
            array_agg(hash) FILTER (WHERE is_skipped) AS skipped_hashes,
            coalesce(array_agg(position) FILTER (WHERE ends_batch), '{}') AS batch_ends, max(position) AS last
        INTO part FROM (
            SELECT *, count(*) FILTER (WHERE is_taken) OVER so_far - is_taken::integer AS count_before,
                coalesce(sum(size) FILTER (WHERE is_taken) OVER so_far, 0) - size * is_taken::integer AS bytes_before
            FROM (
                SELECT position, size, hash, ends_batch, is_ours AND is_free AS is_taken, is_ours AND NOT is_free AS is_skipped FROM (
                    SELECT first + i AS position, bounds[i + 2] - bounds[i + 1] AS size, hashes[i + 1] AS hash,
                        i + 2 = cardinality(bounds) AS ends_batch, coalesce(queue = source, true) AS is_ours,
                        NOT in_order OR coalesce(hashes[i + 1] NOT IN (SELECT unnest(excluded)), true) AS is_free
                    FROM ferrybus_unread(of_topic, state.nexts, page), generate_series(skip, cardinality(bounds) - 2) AS i
                    LIMIT greatest(max_count - cardinality(taken), least(passed, 1024))
                ) AS message
            ) AS message WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
        ) AS message WHERE count_before < max_count - cardinality(taken) AND bytes_before < max_bytes - bytes;
        EXIT WHEN part.last IS NULL;

        taken := taken || part.positions; mine.sizes := mine.sizes || part.sizes; mine.hashes := mine.hashes || part.hashes;
        bytes := bytes + part.bytes;
        state.nexts[((part.last >> 9) & 63) + 1] := part.last + 1;
        FOREACH last IN ARRAY part.batch_ends LOOP
            state.nexts[((last >> 9) & 63) + 1] := greatest(state.nexts[((last >> 9) & 63) + 1], ((last >> 15) + 1) << 15);
        END LOOP;
        IF part.skipped IS NOT NULL THEN
            INSERT INTO ferrybus_pending (queue, rank, done, positions, sizes, hashes)
            VALUES (source, state.version + 1, repeat('0', cardinality(part.skipped))::varbit, part.skipped, part.skipped_sizes, part.skipped_hashes);
        END IF;
        -- Fewer batches than the page, and every message taken, mean the end of the log or of the demand.
        EXIT WHEN cardinality(part.batch_ends) < page AND part.skipped IS NULL AND part.positions IS NOT NULL;
        passed := passed + cardinality(part.batch_ends) + coalesce(cardinality(part.skipped), 0);
        has_more := passed >= most_passed;
        IF cardinality(part.batch_ends) = page THEN page := least(page * 8, 512); END IF;
    END LOOP;
    IF taken = '{}' AND passed = 0 THEN RETURN; END IF;

    IF taken <> '{}' THEN
        INSERT INTO ferrybus_pending VALUES (
            claim, source, me, 0, repeat('0', cardinality(taken))::varbit, taken, mine.sizes, CASE WHEN in_order THEN mine.hashes END,
            CASE WHEN has_history THEN mine.redeliveries END, CASE WHEN has_history THEN mine.failures END);
    END IF;
    UPDATE ferrybus_cursors SET version = version + 1, nexts = state.nexts,
        floor = least(CASE WHEN in_order THEN version + 1 ELSE due END, (
            SELECT rank FROM ferrybus_pending WHERE queue = source AND owner IS NULL AND rank >= state.floor ORDER BY rank LIMIT 1)),
        claims = ARRAY(SELECT id FROM ferrybus_pending WHERE in_order AND id = ANY (state.claims || claim) AND owner IS NOT NULL)
    WHERE queue = source AND version = state.version;
    -- If a crash of the server undoes this claim, its messages come again. Only keys need more.
    IF NOT in_order THEN PERFORM set_config('synchronous_commit', 'off', true); END IF;
END $$;

CREATE FUNCTION ferrybus_history(claim bigint) RETURNS TABLE (place integer, redeliveries integer, failure text)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT entry.place, coalesce(entry.redeliveries, 0), entry.failure
    FROM ferrybus_pending AS pending, ferrybus_entries(pending) AS entry
    WHERE id = claim AND (entry.redeliveries > 0 OR entry.failure IS NOT NULL);
END $$;

-- This and the next two return whether the instance still had its lease.
CREATE FUNCTION ferrybus_complete(me bigint, ids bigint[], places integer[]) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    PERFORM ferrybus_finish(me, ids, places);
    RETURN true;
END $$;

CREATE FUNCTION ferrybus_postpone(me bigint, ids bigint[], places integer[], delays float8[], reasons text[]) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    PERFORM ferrybus_lock_queue(queue, true) FROM (SELECT DISTINCT queue FROM ferrybus_pending WHERE id = ANY (ids) ORDER BY queue) AS queues;
    PERFORM FROM ferrybus_pending WHERE id = ANY (ids) AND owner = me ORDER BY id FOR UPDATE;
    INSERT INTO ferrybus_pending (queue, rank, done, positions, sizes, failures)
    SELECT claim.queue, greatest(ferrybus_micros(clock_timestamp() + make_interval(secs => seconds)), floor), B'0',
        ARRAY[positions[place + 1]], ARRAY[sizes[place + 1]], ARRAY[reason]
    FROM unnest(ids, places, delays, reasons) AS batch (id, place, seconds, reason),
        LATERAL (SELECT * FROM ferrybus_pending WHERE id = batch.id AND owner = me LIMIT 1) AS claim, ferrybus_cursor(claim.queue)
    WHERE get_bit(done, place) = 0;
    PERFORM ferrybus_finish(me, ids, places);
    RETURN true;
END $$;

CREATE FUNCTION ferrybus_reject(
    me bigint, ids bigint[], places integer[], letters text[], reasons text[], keys bytea[], header_lists bytea[], payloads bytea[]
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    PERFORM FROM ferrybus_pending WHERE id = ANY (ids) AND owner = me ORDER BY id FOR UPDATE;
    INSERT INTO ferrybus_dead_letters (id, failure, queue, key, headers, payload)
    SELECT letter, reason, queue, key, headers, payload
    FROM unnest(ids, places, letters, reasons, keys, header_lists, payloads)
        WITH ORDINALITY AS batch (id, place, letter, reason, key, headers, payload, turn),
        LATERAL (SELECT queue, done FROM ferrybus_pending WHERE id = batch.id AND owner = me LIMIT 1) AS claim
    WHERE get_bit(done, place) = 0 ORDER BY turn ON CONFLICT DO NOTHING;
    PERFORM ferrybus_finish(me, ids, places);
    RETURN true;
END $$;

-- Ends an instance that is leaving, if any, and all whose leases have run out. Their claims go to
-- the front of their queues.
CREATE FUNCTION ferrybus_end_instances(leaving bigint) RETURNS void LANGUAGE plpgsql SET jit = off AS $$
DECLARE ended bigint[]; source bigint; state ferrybus_cursors;
BEGIN
    WITH gone AS (
        DELETE FROM ferrybus_instances WHERE id = leaving
        OR id IN (SELECT id FROM ferrybus_instances WHERE expires_at < now() FOR UPDATE SKIP LOCKED) RETURNING id
    ) SELECT array_agg(id) INTO ended FROM gone;
    IF ended IS NULL THEN RETURN; END IF;
    PERFORM ferrybus_require_read_committed();
    FOR source IN SELECT DISTINCT queue FROM ferrybus_pending WHERE owner = ANY (ended) ORDER BY queue LOOP
        PERFORM ferrybus_lock_queue(source, false);
        SELECT * INTO state FROM ferrybus_cursor(source);
        UPDATE ferrybus_pending SET owner = NULL, rank = -(state.version + 1), redeliveries = ARRAY(
            SELECT coalesce(earlier, 0) + (owner IS DISTINCT FROM leaving)::integer FROM unnest(sizes, redeliveries) AS entry (size, earlier))
        WHERE queue = source AND owner = ANY (ended);
        UPDATE ferrybus_cursors SET version = version + 1, floor = -(version + 1) WHERE queue = source AND version = state.version;
    END LOOP;
END $$;

CREATE FUNCTION ferrybus_extend(me bigint, seconds float8) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE ferrybus_instances SET renewed_at = now(), expires_at = now() + make_interval(secs => seconds) WHERE id = me;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM ferrybus_end_instances(NULL);
    RETURN true;
END $$;

-- The position of each message that a queue has not finished.
CREATE FUNCTION ferrybus_unfinished(source bigint) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT position FROM ferrybus_pending AS pending, ferrybus_entries(pending) WHERE queue = source
    UNION ALL
    SELECT (number << 15) | (used << 9) | generate_series(CASE WHEN number = next >> 15 THEN next & 511 ELSE 0 END, count - 1)
    FROM ferrybus_queues AS owning, ferrybus_cursor(source), ferrybus_stripes(topic) AS used, coalesce(nexts[used + 1], 0) AS next, LATERAL (
        SELECT number, cardinality(bounds) - 1 AS count FROM ferrybus_log
        WHERE topic = owning.topic AND stripe = used AND number >= next >> 15 AND coalesce(queue, source) = source OFFSET 0
    ) AS batch WHERE id = source
$$;
