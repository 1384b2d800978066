CREATE TABLE ferrybus_topics (
    name    text PRIMARY KEY,
    ordered boolean NOT NULL
);

-- One group's copy of one topic.
CREATE TABLE ferrybus_queues (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    topic      text NOT NULL REFERENCES ferrybus_topics ON DELETE CASCADE,
    group_name text NOT NULL,
    UNIQUE (topic, group_name)
);

-- Running consumers.
CREATE TABLE ferrybus_instances (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    group_name text NOT NULL,
    joined_at  timestamptz NOT NULL DEFAULT now(),
    renewed_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE ferrybus_messages (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue        bigint NOT NULL,
    -- -infinity on an ordered topic, so that no clock has a say in the order.
    due_at       timestamptz NOT NULL,
    owner        bigint,
    -- A key can be too long for an index.
    key_hash     bigint NOT NULL,
    redeliveries integer NOT NULL DEFAULT 0,
    trials       integer NOT NULL DEFAULT 0,
    key          bytea,
    failure      text,
    headers      bytea NOT NULL,
    payload      bytea
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);
CREATE INDEX ferrybus_messages_free ON ferrybus_messages (queue, due_at, id) WHERE owner IS NULL;
CREATE INDEX ferrybus_messages_owned ON ferrybus_messages (queue, owner, key_hash) WHERE owner IS NOT NULL;

CREATE TABLE ferrybus_dead_letters (
    number  bigint GENERATED ALWAYS AS IDENTITY,
    id      text NOT NULL,
    queue   bigint NOT NULL,
    key     bytea,
    failure text NOT NULL,
    headers bytea NOT NULL,
    payload bytea,
    PRIMARY KEY (id, queue)
);
CREATE INDEX ferrybus_dead_letters_by_queue ON ferrybus_dead_letters (queue, number);

-- Dead letters of any broker. `letter` is the line that an export has, and the rest is for finding it.
CREATE TABLE ferrybus_archive (
    number        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    label         text NOT NULL,
    id            text NOT NULL,
    kind          text NOT NULL,
    type_hash     bigint NOT NULL,
    key_hash      bigint NOT NULL,
    -- Milliseconds since 1970.
    failed_at     bigint NOT NULL,
    claimed_until bigint NOT NULL DEFAULT 0,
    letter        text NOT NULL,
    UNIQUE (label, id)
);
CREATE INDEX ferrybus_archive_by_time ON ferrybus_archive (label, failed_at);
CREATE INDEX ferrybus_archive_by_kind ON ferrybus_archive (label, kind, failed_at);
CREATE INDEX ferrybus_archive_by_type ON ferrybus_archive (label, type_hash, failed_at);
CREATE INDEX ferrybus_archive_by_key ON ferrybus_archive (label, key_hash, failed_at);

-- Each step is one call, so a client that freezes holds no lock. The functions rule out table scans,
-- because a queue goes from empty to huge faster than its statistics and cached plans follow.

CREATE FUNCTION ferrybus_queue_deleted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM ferrybus_messages WHERE queue = old.id AND owner IS NULL;
    DELETE FROM ferrybus_messages WHERE queue = old.id AND owner IS NOT NULL;
    DELETE FROM ferrybus_dead_letters WHERE queue = old.id;
    RETURN NULL;
END $$;
CREATE TRIGGER ferrybus_queue_deleted AFTER DELETE ON ferrybus_queues
    FOR EACH ROW EXECUTE FUNCTION ferrybus_queue_deleted();

-- Gives whether the topic has a queue.
CREATE FUNCTION ferrybus_publish(to_topic text, hashes bigint[], keys bytea[], header_lists bytea[], payloads bytea[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE target record;
BEGIN
    FOR target IN SELECT id, ordered FROM ferrybus_queues JOIN ferrybus_topics ON name = topic WHERE topic = to_topic LOOP
        INSERT INTO ferrybus_messages (queue, due_at, key_hash, key, headers, payload)
        SELECT target.id, CASE WHEN target.ordered THEN '-infinity' ELSE now() END, hash, key, headers, payload
        FROM unnest(hashes, keys, header_lists, payloads) WITH ORDINALITY AS batch (hash, key, headers, payload, place)
        ORDER BY place;
    END LOOP;
    RETURN FOUND;
END $$;

-- Ends an instance that is leaving, if any, and all whose leases have run out.
CREATE FUNCTION ferrybus_reap(leaving bigint) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE ended bigint;
BEGIN
    FOR ended IN
        DELETE FROM ferrybus_instances WHERE id = leaving
        OR id IN (SELECT id FROM ferrybus_instances WHERE expires_at < now() FOR UPDATE SKIP LOCKED)
        RETURNING id
    LOOP
        UPDATE ferrybus_messages
        SET owner = NULL, redeliveries = redeliveries + (ended IS DISTINCT FROM leaving)::integer
        WHERE owner = ended;
    END LOOP;
END $$;

-- Keeps an instance from being reaped until the transaction ends. Gives whether it is still there.
CREATE FUNCTION ferrybus_pin(me bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM ferrybus_instances WHERE id = me FOR KEY SHARE;
    RETURN FOUND;
END $$;

CREATE FUNCTION ferrybus_renew(me bigint, seconds float8) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE ferrybus_instances SET renewed_at = now(), expires_at = now() + make_interval(secs => seconds)
    WHERE id = me;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM ferrybus_reap(NULL);
    RETURN true;
END $$;

-- The planner takes this for a short list, and so always hashes it.
CREATE FUNCTION ferrybus_keys_of_others(me bigint, source bigint) RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT key_hash FROM ferrybus_messages WHERE queue = source AND owner <> me;
END $$;

-- Gives only ids, since a long answer would wait for the client with the locks held. Gives NULL if
-- the lease has run out. Here and below, `coalesce` leaves the primary key as the only index that fits.
CREATE FUNCTION ferrybus_claim(me bigint, source bigint, in_order boolean, max_count bigint, max_bytes bigint)
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE ids bigint[];
BEGIN
    -- A second round follows a lost race, and has the lock from its start.
    FOR round IN 1..2 LOOP
        IF in_order THEN
            -- This may pass over a long backlog of other instances' keys, so it comes before the lock.
            ids := ARRAY(
                SELECT id FROM ferrybus_messages WHERE queue = source AND owner IS NULL
                AND key_hash NOT IN (SELECT * FROM ferrybus_keys_of_others(me, source))
                ORDER BY due_at, id LIMIT max_count);
        ELSE
            ids := ARRAY(
                SELECT id FROM ferrybus_messages WHERE queue = source AND owner IS NULL AND due_at <= now()
                ORDER BY due_at, id LIMIT max_count FOR UPDATE SKIP LOCKED);
        END IF;
        EXIT WHEN ids = '{}';
        IF NOT ferrybus_pin(me) THEN RETURN NULL; END IF;
        -- Claims take turns, so that each sees which keys the one before took.
        IF in_order THEN
            PERFORM pg_advisory_xact_lock('ferrybus_queues'::regclass::oid::integer, (source % 2147483647)::integer);
        END IF;
        ids := ARRAY(
            SELECT id FROM (
                SELECT id, sum(coalesce(length(payload), 0) + length(headers))
                    OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                FROM ferrybus_messages WHERE id = ANY (ids) AND coalesce(owner, 0) = 0
                AND NOT (in_order AND key_hash IN (SELECT * FROM ferrybus_keys_of_others(me, source)))
            ) AS free WHERE coalesce(bytes_before, 0) < max_bytes);
        EXIT WHEN ids <> '{}';
    END LOOP;
    IF ids <> '{}' THEN
        UPDATE ferrybus_messages SET owner = me WHERE id = ANY (ids);
    END IF;
    RETURN ids;
END $$;

CREATE FUNCTION ferrybus_read(me bigint, ids bigint[]) RETURNS SETOF ferrybus_messages LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT * FROM ferrybus_messages WHERE id = ANY (ids) AND coalesce(owner, 0) = me;
END $$;

CREATE FUNCTION ferrybus_acknowledge(me bigint, ids bigint[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN; END IF;
    DELETE FROM ferrybus_messages WHERE id = ANY (ids) AND coalesce(owner, 0) = me;
END $$;

CREATE FUNCTION ferrybus_retry(me bigint, ids bigint[], delays float8[], failures text[]) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE entry record;
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    FOR entry IN SELECT * FROM unnest(ids, delays, failures) AS batch (id, seconds, failure) LOOP
        UPDATE ferrybus_messages
        SET owner = NULL, redeliveries = 0, due_at = now() + make_interval(secs => entry.seconds), failure = entry.failure
        WHERE id = entry.id AND coalesce(owner, 0) = me;
    END LOOP;
    RETURN true;
END $$;

CREATE FUNCTION ferrybus_bury(me bigint, ids bigint[], letters text[], failures text[]) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE entry record;
BEGIN
    IF NOT ferrybus_pin(me) THEN RETURN false; END IF;
    FOR entry IN SELECT * FROM unnest(ids, letters, failures) AS batch (id, letter, failure) LOOP
        WITH gone AS (DELETE FROM ferrybus_messages WHERE id = entry.id AND coalesce(owner, 0) = me RETURNING *)
        INSERT INTO ferrybus_dead_letters (id, failure, queue, key, headers, payload)
        SELECT entry.letter, entry.failure, queue, key, headers, payload FROM gone;
    END LOOP;
    RETURN true;
END $$;

-- An entry with no headers is discarded. Gives, for each, whether it was still there.
CREATE FUNCTION ferrybus_resolve(
    source bigint, in_order boolean, letters text[], hashes bigint[], keys bytea[], header_lists bytea[], payloads bytea[]
) RETURNS boolean[] LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE entry record; results boolean[] := '{}';
BEGIN
    FOR entry IN
        SELECT * FROM unnest(letters, hashes, keys, header_lists, payloads) AS batch (letter, hash, key, headers, payload)
    LOOP
        DELETE FROM ferrybus_dead_letters WHERE id = entry.letter AND queue + 0 = source;
        results := results || FOUND;
        IF FOUND AND entry.headers IS NOT NULL THEN
            INSERT INTO ferrybus_messages (queue, due_at, key_hash, key, headers, payload)
            VALUES (source, CASE WHEN in_order THEN '-infinity' ELSE now() END, entry.hash, entry.key, entry.headers, entry.payload);
        END IF;
    END LOOP;
    RETURN results;
END $$;
