-- A replica that takes over may give an id to a second row. The nonce tells the two apart.
-- Its default is set apart, so that the table is not rewritten.
ALTER TABLE ferrybus_outbox ADD COLUMN nonce bigint;
ALTER TABLE ferrybus_outbox ALTER COLUMN nonce SET DEFAULT CAST(1 + random() * 9e15 AS bigint);
CREATE INDEX ferrybus_outbox_refused ON ferrybus_outbox (id) WHERE attempts > 0;

-- A scheduled message now says when it is due, or an inbox might find it too old. This adds that header.
UPDATE ferrybus_outbox SET size = size + 46, headers = headers || int4send(14) || 'ce_publishtime' || int4send(24)
    || convert_to(to_char(to_timestamp(publish_at / 1000.0) AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'), 'UTF8')
WHERE state = 1;

-- A table in a logical publication cannot be updated without a primary key.
ALTER TABLE ferrybus_outbox_relay ADD COLUMN id smallint PRIMARY KEY DEFAULT 1;

-- One row: how large a message may be, in bytes. NULL is no limit.
CREATE TABLE ferrybus_outbox_limits (
    -- A random number, which tells this outbox from others.
    outbox_id           bigint PRIMARY KEY,
    -- From the application.
    given_bytes         bigint,
    -- From the relay that started last: the whole message, and its key and headers.
    broker_bytes        bigint,
    broker_header_bytes bigint
);
INSERT INTO ferrybus_outbox_limits (outbox_id) VALUES (CAST(random() * 9e15 AS bigint));
GRANT SELECT ON ferrybus_outbox_limits TO PUBLIC;

-- Each role gets the rights on the new table that it has on ferrybus_outbox_relay.
DO $$
DECLARE held record;
BEGIN
    FOR held IN
        SELECT grantee, privilege_type FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = 'ferrybus_outbox_relay'::regclass
    LOOP
        EXECUTE format('GRANT %s ON ferrybus_outbox_limits TO %s', held.privilege_type,
            CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;

-- The relay's steps. The settings rule out scans, because the table goes from empty to huge faster than
-- its statistics and cached plans follow. `ids` are sorted, so `width_bucket` finds an id's place in them.

CREATE FUNCTION ferrybus_outbox_wake(ids bigint[], now_ms bigint) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE ferrybus_outbox SET state = 0, due_at = NULL
    WHERE id = ANY (ids) AND state + 0 IN (1, 2, 3) AND due_at + 0 <= now_ms;
END $$;

-- The oldest ready rows, from one snapshot. Those behind a stuck row of their key have no content.
CREATE FUNCTION ferrybus_outbox_read(max_bytes bigint) RETURNS TABLE (
    id bigint, nonce bigint, is_blocked bigint, attempts bigint, lane bigint, topic text, partitions bigint,
    retention_ms bigint, allows_no_group bigint, key bytea, headers bytea, payload bytea
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT next.id, coalesce(stored.nonce, 0), next.is_blocked, stored.attempts, stored.lane, stored.topic,
        stored.partitions, stored.retention_ms, stored.allows_no_group,
        CASE next.is_blocked WHEN 0 THEN stored.key END,
        CASE next.is_blocked WHEN 0 THEN stored.headers END,
        CASE next.is_blocked WHEN 0 THEN stored.payload END
    FROM (
        SELECT ready.id, ready.is_blocked,
            sum(ready.size * (1 - ready.is_blocked)) OVER (ORDER BY ready.id) - ready.size AS bytes_before
        FROM ferrybus_outbox_next() AS ready
    ) AS next,
    LATERAL (SELECT * FROM ferrybus_outbox AS whole WHERE whole.id = next.id OFFSET 0) AS stored
    WHERE next.is_blocked = 1 OR next.bytes_before < max_bytes;
END $$;

CREATE FUNCTION ferrybus_outbox_defer(
    ids bigint[], nonces bigint[], new_state bigint, new_attempts bigint, new_error text, until_ms bigint
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE ferrybus_outbox
    SET state = new_state, attempts = coalesce(new_attempts, attempts), error = coalesce(new_error, error), due_at = until_ms
    WHERE id = ANY (ids) AND coalesce(nonce, 0) = nonces[width_bucket(id, ids)] AND state + 0 = 0;
END $$;

-- Deletes rows that were sent, and makes those ready that were held in their lanes.
CREATE FUNCTION ferrybus_outbox_delete(ids bigint[], nonces bigint[], lanes bigint[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    UPDATE ferrybus_outbox SET state = 0, due_at = NULL WHERE state IN (2, 3) AND state + 0 = 3 AND lane = ANY (lanes);
    DELETE FROM ferrybus_outbox WHERE id = ANY (ids) AND coalesce(nonce, 0) = nonces[width_bucket(id, ids)];
END $$;

-- What `outbox::Insert` calls. Writers of one key take turns until they commit.
CREATE FUNCTION ferrybus_outbox_insert(
    lane bigint, state bigint, due_at bigint, size bigint, partitions bigint, retention_ms bigint, allows_no_group bigint,
    topic text, key bytea, headers bytea, payload bytea
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    header_bytes bigint := size - coalesce(length(payload), 0);
    most bigint;
    most_in_headers bigint;
BEGIN
    SELECT least(given_bytes, broker_bytes, 16777216), least(broker_header_bytes, 49152)
    INTO most, most_in_headers FROM ferrybus_outbox_limits;
    IF size > most THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'the message is too large for the broker: %s bytes, and the limit is %s bytes', size, most);
    ELSIF header_bytes > most_in_headers THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'the key and headers are too large for the broker: %s bytes, and the limit is %s bytes', header_bytes, most_in_headers);
    END IF;
    IF lane IS NOT NULL AND due_at IS NULL THEN
        PERFORM pg_advisory_xact_lock(lane);
    END IF;
    INSERT INTO ferrybus_outbox
        (lane, state, due_at, publish_at, size, partitions, retention_ms, allows_no_group, topic, key, headers, payload)
    VALUES (lane, state, due_at, coalesce(due_at, CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)),
        size, partitions, retention_ms, allows_no_group, topic, key, headers, payload);
END $$;

-- The product of two numbers modulo 2^64, with the bits of an unsigned one.
CREATE FUNCTION ferrybus_wrapping_multiply(a bigint, b bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CAST(mod(mod(CAST(a AS numeric) * b, 18446744073709551616) + 27670116110564327424, 18446744073709551616)
        - 9223372036854775808 AS bigint)
$$;

-- `adapter::stable_hash`: 64-bit FNV-1a, and then the finaliser of MurmurHash3.
CREATE FUNCTION ferrybus_stable_hash(bytes bytea) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    hash bigint := CAST(x'cbf29ce484222325' AS bigint);
    factor bigint;
BEGIN
    FOR place IN 0..length(bytes) - 1 LOOP
        hash := ferrybus_wrapping_multiply(hash # get_byte(bytes, place), 1099511628211);
    END LOOP;
    -- The mask makes the shift an unsigned one.
    FOREACH factor IN ARRAY ARRAY[CAST(x'ff51afd7ed558ccd' AS bigint), CAST(x'c4ceb9fe1a85ec53' AS bigint)] LOOP
        hash := ferrybus_wrapping_multiply(hash # ((hash >> 33) & 2147483647), factor);
    END LOOP;
    RETURN hash # ((hash >> 33) & 2147483647);
END $$;

-- Adds an event to the outbox, for a service in any language. Returns the event's id.
CREATE FUNCTION ferrybus_outbox_publish(
    topic text,
    ordered boolean,
    type text,
    payload json DEFAULT NULL,
    key text DEFAULT NULL,
    version integer DEFAULT 1,
    id text DEFAULT NULL,
    source text DEFAULT '/sql',
    headers jsonb DEFAULT '{}',
    publish_at timestamptz DEFAULT NULL,
    payload_bytes bytea DEFAULT NULL,
    content_type text DEFAULT NULL,
    partitions integer DEFAULT 6,
    retention interval DEFAULT '7 days'
) RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    key_bytes bytea := convert_to(key, 'UTF8');
    body bytea := coalesce(convert_to(CAST(payload AS text), 'UTF8'), payload_bytes);
    own jsonb;
    packed bytea;
    problem text;
BEGIN
    id := coalesce(id, CAST(gen_random_uuid() AS text));
    headers := coalesce(headers, '{}');
    own := jsonb_build_object(
        'ce_specversion', '1.0', 'ce_id', id, 'ce_type', type, 'ce_source', source, 'ce_dataversion', version,
        'ce_time', to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'),
        'content-type', coalesce(content_type, CASE WHEN payload_bytes IS NULL THEN 'application/json' ELSE 'application/octet-stream' END));
    IF publish_at IS NOT NULL THEN
        own := own || jsonb_build_object('ce_publishtime', to_char(publish_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'));
    END IF;
    problem := CASE
        WHEN num_nulls(topic, ordered, type, version, source, partitions, retention) > 0 THEN
            'topic, ordered, type, version, source, partitions and retention may not be NULL'
        WHEN length(topic) > 64 OR topic COLLATE "C" !~ '^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$' OR strpos(topic, '--') > 0 THEN
            'a topic''s name has up to 64 ASCII letters, digits, ".", "_" and "-", a letter or digit at each end, and no "--"'
        WHEN ordered AND key IS NULL THEN 'the topic is ordered, so a message needs a key'
        WHEN length(key_bytes) > 49152 THEN 'the key is too large: the limit is 49152 bytes with the headers'
        WHEN '' IN (type, id, source) THEN 'type, id and source may not be empty'
        WHEN num_nonnulls(payload, payload_bytes) <> 1 THEN 'give either payload or payload_bytes'
        WHEN version < 0 OR partitions NOT BETWEEN 1 AND 65535 OR retention < '1 second' THEN
            'version, partitions or retention is out of range'
        WHEN NOT isfinite(publish_at) THEN 'publish_at must be a finite time'
        WHEN jsonb_typeof(headers) <> 'object' THEN 'headers must be a JSON object'
        WHEN coalesce((own || headers) ->> 'ce_time', '') !~ '^\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:[0-5]\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)$' THEN
            'the header ce_time must be a time like 2030-01-31T12:00:00Z'
    END;
    IF problem IS NULL THEN
        SELECT format('the header name %L must have 1 to 255 bytes, and not start with "ferrybus-" or repeat an argument', left(name, 40))
        INTO problem FROM jsonb_object_keys(headers) AS name
        WHERE octet_length(convert_to(name, 'UTF8')) NOT BETWEEN 1 AND 255 OR name LIKE 'ferrybus-%' OR (own ? name AND name <> 'ce_time');
    END IF;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'cannot add to the outbox: ' || problem;
    END IF;
    -- The cast refuses a date that does not exist.
    PERFORM CAST(headers ->> 'ce_time' AS timestamptz);
    -- Each name and each value stands behind its length. A length of -1 means that there is no value.
    SELECT string_agg(int4send(length(name)) || name || int4send(coalesce(length(value), -1)) || coalesce(value, ''), '' ORDER BY name)
    INTO packed FROM (
        SELECT convert_to(header.name, 'UTF8') AS name, convert_to(header.value, 'UTF8') AS value
        FROM jsonb_each_text(own || headers) AS header (name, value)
    ) AS encoded;
    PERFORM ferrybus_outbox_insert(
        CASE WHEN ordered THEN ferrybus_stable_hash(convert_to(topic || '/', 'UTF8') || key_bytes) END,
        CAST(publish_at IS NOT NULL AS integer),
        CAST(ceil(extract(epoch FROM publish_at) * 1000) AS bigint),
        coalesce(length(key_bytes), 0) + length(packed) + length(body),
        partitions, CAST(extract(epoch FROM retention) * 1000 AS bigint), 0, topic, key_bytes, packed, body);
    RETURN id;
END $$;
