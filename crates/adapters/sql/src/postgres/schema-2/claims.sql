-- Claiming and settling messages. Locks are taken in this order: instance, queue, pending rows.

CREATE FUNCTION ferrybus_cursor(source bigint) RETURNS SETOF ferrybus_cursors LANGUAGE sql STABLE AS $$
    SELECT * FROM ferrybus_cursors WHERE queue = source ORDER BY version DESC LIMIT 1
$$;

-- Whoever changes a queue's cursor holds its lock alone. Whoever adds a retry shares the lock.
CREATE FUNCTION ferrybus_lock_queue(source bigint, is_shared boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE class integer := 'ferrybus_queues'::regclass::oid::integer; key integer := source % 2147483647;
BEGIN
    RETURN ferrybus_require_read_committed()
        AND CASE WHEN is_shared THEN pg_advisory_xact_lock_shared(class, key) ELSE pg_advisory_xact_lock(class, key) END IS NOT NULL;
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
        WHERE queue = source AND owner IS NULL AND rank BETWEEN lowest AND highest AND NOT coalesce(keys <@ excluded, false)
        ORDER BY rank, id
    ) AS unclaimed, ferrybus_entries(pending) AS entry
    WHERE hash IS NULL OR hash NOT IN (SELECT unnest(excluded))
$$;

CREATE FUNCTION ferrybus_held_keys(me bigint, claims bigint[]) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT DISTINCT hash FROM ferrybus_pending AS claim, ferrybus_entries(claim) WHERE id = ANY (claims) AND owner <> me
$$;

-- Marks messages as done, in rows that `holder` still owns, and deletes each row that is then all done.
CREATE FUNCTION ferrybus_finish(holder bigint, ids bigint[], places integer[]) RETURNS boolean LANGUAGE plpgsql AS $$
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
    RETURN true;
END $$;

-- Chooses up to `max_count` unread messages, and skips those of the `excluded` keys. It changes
-- nothing, and returns where the cursor then is. `passed` counts batches and skipped messages.
-- `messages` has those that it chose, if they are a few whole batches, and is otherwise NULL.
CREATE FUNCTION ferrybus_choose_unread(
    state ferrybus_cursors, excluded bigint[], max_count integer, max_bytes bigint, most_passed integer,
    OUT positions bigint[], OUT sizes integer[], OUT hashes bigint[], OUT messages bytea,
    OUT skipped bigint[], OUT skipped_sizes integer[], OUT skipped_hashes bigint[], OUT nexts bigint[], OUT passed integer
) LANGUAGE plpgsql AS $$
DECLARE page integer := 8; seen integer; batch record; first bigint; bounds integer[]; keys bigint[]; is_excluded boolean[]; size integer;
BEGIN
    positions := '{}'; sizes := '{}'; hashes := '{}'; skipped := '{}'; skipped_sizes := '{}'; skipped_hashes := '{}';
    nexts := state.nexts; passed := 0; messages := '';
    LOOP
        seen := 0;
        FOR batch IN
            SELECT *, CASE WHEN excluded <> '{}' THEN ARRAY(SELECT hash IN (SELECT unnest(excluded)) FROM unnest(unread.hashes) AS hash) END AS mask
            FROM ferrybus_unread(state.topic, nexts, page) AS unread
        LOOP
            first := batch.first; bounds := batch.bounds; keys := batch.hashes; is_excluded := batch.mask;
            IF coalesce(batch.queue, state.queue) = state.queue THEN
                FOR i IN batch.skip + 1 .. cardinality(bounds) - 1 LOOP
                    IF max_count <= 0 OR max_bytes <= 0 OR passed >= most_passed THEN
                        nexts[((first >> 9) & 63) + 1] := first + i - 1;
                        IF i > batch.skip + 1 THEN messages := NULL; END IF;
                        RETURN;
                    END IF;
                    size := bounds[i + 1] - bounds[i];
                    IF is_excluded[i] THEN
                        skipped := array_append(skipped, first + i - 1); skipped_sizes := array_append(skipped_sizes, size);
                        skipped_hashes := array_append(skipped_hashes, keys[i]); passed := passed + 1;
                    ELSE
                        positions := array_append(positions, first + i - 1); sizes := array_append(sizes, size);
                        IF state.ordered THEN hashes := array_append(hashes, keys[i]); END IF;
                        max_count := max_count - 1; max_bytes := max_bytes - size;
                    END IF;
                END LOOP;
                messages := CASE WHEN batch.skip = 0 AND skipped = '{}' AND length(messages) + length(batch.data) <= 65536 THEN messages || batch.data END;
            END IF;
            nexts[((first >> 9) & 63) + 1] := ((first >> 15) + 1) << 15;
            passed := passed + 1; seen := seen + 1;
        END LOOP;
        EXIT WHEN seen < page OR max_count <= 0 OR max_bytes <= 0 OR passed >= most_passed;
        page := least(page * 8, 512);
    END LOOP;
END $$;

-- Claims waiting messages, and then unread ones. On an ordered topic, it skips the `blocked` keys
-- and those that another instance holds. It returns the messages only if they fit a socket's buffer,
-- since a long answer would wait for the client with the locks held.
-- `taken` is NULL if the lease has run out, or `me` is NULL.
CREATE FUNCTION ferrybus_take(
    me bigint, source bigint, claim bigint, blocked bigint[], max_count integer, max_bytes bigint,
    OUT taken bigint[], OUT lengths integer[], OUT messages bytea, OUT has_history boolean, OUT has_more boolean
) LANGUAGE plpgsql STRICT
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    most_passed constant integer := 4096;
    state ferrybus_cursors; earlier ferrybus_cursors; waiting ferrybus_pending; unread record;
    excluded bigint[] := blocked; due bigint; lowest bigint; ids bigint[]; places integer[]; bytes bigint;
    is_locked boolean := false; setting text;
BEGIN
    taken := '{}'; has_history := false; has_more := false;
    SELECT * INTO state FROM ferrybus_cursor(source);
    due := CASE WHEN state.ordered THEN 1::bigint << 62 ELSE ferrybus_micros(clock_timestamp()) END;
    lowest := state.floor;
    -- The search may pass over a long backlog of skipped keys, so it comes before the lock. It is
    -- made again under the lock if another instance has moved the cursor meanwhile.
    LOOP
        IF state.queue IS NULL THEN RETURN; END IF;
        IF state.claims <> '{}' THEN excluded := excluded || ARRAY(SELECT * FROM ferrybus_held_keys(me, state.claims)); END IF;
        waiting := NULL; ids := NULL; bytes := 0;
        PERFORM FROM ferrybus_pending WHERE queue = source AND owner IS NULL AND rank BETWEEN lowest AND due LIMIT 1;
        IF FOUND THEN
            SELECT min(rank), array_agg(id), array_agg(place), coalesce(sum(size), 0),
                array_agg(position), array_agg(size), array_agg(hash), array_agg(redeliveries), array_agg(failure),
                coalesce(bool_or(redeliveries > 0 OR failure IS NOT NULL), false)
            INTO waiting.rank, ids, places, bytes,
                waiting.positions, waiting.sizes, waiting.hashes, waiting.redeliveries, waiting.failures, has_history
            FROM (
                SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
                FROM (SELECT * FROM ferrybus_waiting(source, lowest, due, excluded) LIMIT max_count) AS oldest
            ) AS entry WHERE bytes_before < max_bytes;
        ELSE
            has_history := false;
        END IF;
        unread := ferrybus_choose_unread(state, excluded, max_count - coalesce(cardinality(ids), 0), max_bytes - bytes, most_passed);
        IF ids IS NULL AND unread.positions = '{}' AND unread.passed = 0 THEN RETURN; END IF;
        EXIT WHEN is_locked;

        IF NOT ferrybus_pin(me) THEN taken := NULL; RETURN; END IF;
        is_locked := ferrybus_lock_queue(source, false);
        earlier := state;
        SELECT * INTO state FROM ferrybus_cursor(source);
        EXIT WHEN state.version = earlier.version;
        -- The skipped keys that the search passed are still excluded. A row that was added since
        -- has a higher rank than those, or has lowered the floor.
        lowest := CASE WHEN state.ordered AND state.floor >= earlier.floor THEN least(waiting.rank, earlier.version + 1) ELSE state.floor END;
    END LOOP;

    taken := waiting.positions || unread.positions; has_more := unread.passed >= most_passed;
    IF ids IS NOT NULL THEN
        PERFORM ferrybus_finish(NULL, ids, places);
    ELSIF unread.messages IS NOT NULL THEN
        lengths := unread.sizes; messages := unread.messages;
    END IF;
    IF unread.skipped <> '{}' THEN
        INSERT INTO ferrybus_pending (queue, rank, done, positions, sizes, hashes, keys)
        SELECT source, state.version + 1, repeat('0', least(cardinality(unread.skipped) - low + 1, 512))::varbit,
            unread.skipped[low : low + 511], unread.skipped_sizes[low : low + 511], unread.skipped_hashes[low : low + 511],
            (SELECT array_agg(DISTINCT hash) FROM unnest(unread.skipped_hashes[low : low + 511]) AS hash HAVING count(DISTINCT hash) <= 16)
        FROM generate_series(1, cardinality(unread.skipped), 512) AS low;
    END IF;
    IF taken <> '{}' THEN
        INSERT INTO ferrybus_pending VALUES (
            claim, source, me, 0, repeat('0', cardinality(taken))::varbit, taken, waiting.sizes || unread.sizes,
            CASE WHEN state.ordered THEN waiting.hashes || unread.hashes END,
            CASE WHEN has_history THEN waiting.redeliveries END, CASE WHEN has_history THEN waiting.failures END);
    END IF;
    IF state.ordered THEN
        state.claims := ARRAY(SELECT id FROM ferrybus_pending WHERE id = ANY (state.claims || claim) AND owner IS NOT NULL);
    ELSE
        -- If a crash of the server undoes this claim, its messages come again. Only keys need more.
        setting := set_config('synchronous_commit', 'off', true);
    END IF;
    UPDATE ferrybus_cursors SET version = version + 1, nexts = unread.nexts, claims = state.claims,
        floor = least(CASE WHEN ordered THEN version + 1 ELSE due END, (
            SELECT rank FROM ferrybus_pending WHERE queue = source AND owner IS NULL AND rank >= state.floor ORDER BY rank LIMIT 1))
    WHERE queue = source AND version = state.version;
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
    RETURN ferrybus_finish(me, ids, places);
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
    RETURN ferrybus_finish(me, ids, places);
END $$;

CREATE FUNCTION ferrybus_reject(
    me bigint, ids bigint[], places integer[], letters text[], reasons text[], message_keys bytea[], header_lists bytea[], payloads bytea[]
) RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    PERFORM FROM ferrybus_pending WHERE id = ANY (ids) AND owner = me ORDER BY id FOR UPDATE;
    INSERT INTO ferrybus_dead_letters (id, failure, queue, key, headers, payload)
    SELECT letter, reason, queue, key, headers, payload
    FROM unnest(ids, places, letters, reasons, message_keys, header_lists, payloads)
        WITH ORDINALITY AS batch (id, place, letter, reason, key, headers, payload, turn),
        LATERAL (SELECT queue, done FROM ferrybus_pending WHERE id = batch.id AND owner = me LIMIT 1) AS claim
    WHERE get_bit(done, place) = 0 ORDER BY turn ON CONFLICT DO NOTHING;
    RETURN ferrybus_finish(me, ids, places);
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
    FROM ferrybus_cursor(source) AS owning, ferrybus_stripes(topic) AS used, coalesce(nexts[used + 1], 0) AS next, LATERAL (
        SELECT number, cardinality(bounds) - 1 AS count FROM ferrybus_log
        WHERE topic = owning.topic AND stripe = used AND number >= next >> 15 AND coalesce(queue, source) = source OFFSET 0
    ) AS batch
$$;
